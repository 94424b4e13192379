from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shapecheck import CannotCheckError
from shapecheck.config.options import Options
from shapecheck.config.quantities import parse_bytes, parse_count

quick = settings(derandomize=True, max_examples=100, deadline=None)


@pytest.mark.parametrize(
    ("written", "noun", "number"),
    [
        ("5M", "params", 5_000_000),
        ("5m", "params", 5_000_000),
        ("1.5B", "params", 1_500_000_000),
        ("1.5 billion parameters", "params", 1_500_000_000),
        ("0.1k", "params", 100),
        ("5_000_000", "params", 5_000_000),
        ("5,000,000", "params", 5_000_000),
        ("5\u202f000\u202f000", "params", 5_000_000),
        ("100,000", "params", 100_000),
        ("\uff15\uff2d", "params", 5_000_000),
        (" 2 GFLOPs ", "flops", 2_000_000_000),
        ("1e9", "flops", 1_000_000_000),
        ("1EFLOPs", "flops", 10**18),
        ("4.089GMACs", "macs", 4_089_000_000),
        (2.5e9, "macs", 2_500_000_000),
        (0, "params", 0),
    ],
)
def test_counts(written, noun, number):
    assert parse_count(written, noun) == number


@pytest.mark.parametrize(
    ("written", "size"),
    [
        ("8GB", 8 * 10**9),
        ("8 gb", 8 * 10**9),
        ("8GiB", 8 * 2**30),
        ("8Gi", 8 * 2**30),
        ("0.1GiB", 2**30 // 10),
        ("512B", 512),
        ("1e9", 10**9),
        (24, 24),
    ],
)
def test_sizes(written, size):
    assert parse_bytes(written) == size


@pytest.mark.parametrize(
    ("option", "value", "said"),
    [
        ("max_memory", "8G", "8GiB .* or 8GB"),
        ("max_memory", "8Gb", "8GiB .* or 8GB"),
        ("fit", "24", "24GiB .* or 24GB"),
        ("max_memory", "1.5B", "not a whole number"),
        ("max_memory", "8 GiBs", "did you mean `GiB`"),
        ("max_params", "1,5M", "write 1.5M"),
        ("max_params", "1,500M", "1.500M or 1_500M"),
        ("max_params", "5.000", "5_000"),
        ("max_params", "5.000.000", "5_000_000"),
        ("max_params", "5MB", "unknown unit `MB`"),
        ("max_params", "1.5", "is its unit missing"),
        ("max_params", "-5M", "not a quantity"),
        ("max_params", True, "not a quantity"),
        ("max_params", float("nan"), "not a quantity"),
        ("max_params", "1e999", "too large"),
        ("max_flops", "2 GMACs", "did you mean max-macs"),
        ("max_parms", "5M", "did you mean `max_params`"),
        ("max-flop", "5M", "did you mean `max-flops`"),
        ("ignore", "over-bugdet", "did you mean `over-budget`"),
        ("mode", "trian", "did you mean `train`"),
        ("device", "gpu", "choose from cuda, cpu"),
        ("precision", "bf16", "did you mean `bf16-mixed`"),
        ("devices", 0, "at least 1"),
        ("devices", 2, "needs a `strategy`"),
        ("strategy", "fsdp", "needs the number of `devices`"),
        ("dim", "T", "such as T=128"),
        ("dim", ["T=1", "T=2"], "two sizes"),
        ("loss", 3, "neither"),
        ("checkpoint", {}, "expected a file's path"),
    ],
)
def test_refusals_name_the_remedy(option, value, said):
    with pytest.raises(CannotCheckError, match=said):
        Options.parse({option: value})


def test_every_door_may_spell_options_its_own_way():
    typed = {"max-params": "5M", "dim": ("B=2,T=8",), "ignore": ("over-budget",), "precision": "32"}
    coded = {"max_params": 5e6, "dim": {"B": 2, "T": 8}, "ignore": "over_budget", "precision": 32}
    expected = Options(
        budgets={"params": 5_000_000},
        dim={"B": 2, "T": 8},
        ignore=frozenset({"over-budget"}),
        precision="32",
    )
    assert Options.parse(typed) == Options.parse(coded) == expected


@quick
@given(st.integers(0, 10**24))
def test_every_spelling_of_a_number_is_exact(number):
    spellings = [f"{number}", f"{number:_}", f"{number:,}", f"{Decimal(number).scaleb(-6):f}M"]
    assert {parse_count(spelling, "params") for spelling in spellings} == {number}


@quick
@given(st.text("0123456789.,_' eE+-GMiBb²", max_size=8))
def test_any_text_is_a_size_or_a_clear_refusal(text):
    try:
        assert parse_bytes(text) >= 0
    except CannotCheckError as error:
        assert "`" in str(error)
