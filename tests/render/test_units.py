import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shapecheck.report import units


@pytest.mark.parametrize(
    ("number", "text"),
    [(0, "0"), (999, "999"), (25_557_032, "25.6M"), (999_999, "1.00M"), (-4_100, "-4.10K")],
)
def test_count(number, text):
    assert units.count(number) == text


@pytest.mark.parametrize(
    ("nbytes", "text"),
    [(0, "0 B"), (1_288_490_189, "1.2 GiB"), (2**20 - 1, "1.0 MiB"), (300 * 2**30, "300 GiB")],
)
def test_size(nbytes, text):
    assert units.size(nbytes) == text


def test_parameters_come_in_billions():
    assert units.parameters(70_553_706_496) == "70.6B"


@settings(derandomize=True)
@given(st.integers(1000, 10**20))
def test_a_count_is_short_and_within_half_a_percent(number):
    text = units.count(number)
    assert len(text) <= 5
    assert float(text[:-1]) * 1000 ** " KMGTPE".index(text[-1]) == pytest.approx(number, rel=0.0051)


def test_a_share_is_never_rounded_to_nothing_or_everything():
    shares = [units.share(part, 1000) for part in (0, 1, 500, 999, 1000)]
    assert shares == ["", "<1%", "50%", ">99%", "100%"]
