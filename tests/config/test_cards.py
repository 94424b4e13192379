import pytest

from shapecheck.config.cards import find_card, known_cards
from shapecheck.errors import CannotCheckError

COMPLETE = """
memory = "16GiB"
compute_capability = 8.9
sm_count = 34
bandwidth_gb_s = 288
fp32_tflops = 22
fp16_tflops = 44
"""


@pytest.fixture
def described(tmp_path):
    def describe(text, encoding="utf-8"):
        (tmp_path / "mine.toml").write_text(text, encoding=encoding)
        return find_card(str(tmp_path / "mine.toml"))

    return describe


def test_the_measured_card_has_the_memory_that_cuda_reported():
    assert find_card("h100").memory == 85017493504


@pytest.mark.parametrize("name", ["rtx4090", "RTX 4090", " rtx-4090", "NVIDIA GeForce RTX 4090"])
def test_a_name_is_found_however_it_is_typed(name):
    assert find_card(name) is known_cards()["rtx4090"]


def test_a_name_that_fits_two_cards_lists_both():
    with pytest.raises(CannotCheckError, match="`a100-40gb` or `a100-80gb`"):
        find_card("a100")


def test_only_cards_from_ampere_on_have_tf32():
    assert all(card.has_bfloat16 == bool(card.tf32_tflops) for card in known_cards().values())


@pytest.mark.parametrize("text", [COMPLETE, "[card]" + COMPLETE, COMPLETE.replace("\n", "\r\n")])
def test_a_file_describes_a_card(described, text):
    card = described(text, encoding="utf-8-sig")
    assert (card.name, card.memory, card.compute_capability) == ("mine", 16 * 2**30, (8, 9))


def test_a_file_can_change_a_known_card(described):
    card = described('like = "rtx4090"\nmemory = "48GiB"')
    assert card == find_card("rtx4090")._replace(name="mine", memory=48 * 2**30)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("memory = ", "not valid TOML"),
        ('memory = "8GiB"', "lacks compute_capability, sm_count"),
        ('like = "t4"\nmemory = 24', "memory: `24` is ambiguous"),
        ('like = "t4"\nfp16_tflops = 0', "not a positive number"),
        ('like = "t4"\nbandwith_gb_s = 1', "did you mean `bandwidth_gb_s`"),
        ('like = "mine.toml"', "unknown card"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(described, text, message):
    with pytest.raises(CannotCheckError, match=message):
        described(text)


def test_a_number_may_be_quoted(tmp_path):
    (tmp_path / "mine.toml").write_text('like = "t4"\nsm_count = "34"\nfp32_tflops = "22.5"')
    card = find_card(tmp_path / "mine.toml")
    assert (card.sm_count, card.fp32_tflops) == (34, 22.5)
