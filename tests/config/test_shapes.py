import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shapecheck.config.shapes import _ALIASES, InputSpec, parse_spec
from shapecheck.errors import CannotCheckError


@settings(derandomize=True)
@given(
    dims=st.lists(st.integers(0, 999) | st.sampled_from(["B", "T", "H"]), min_size=1, max_size=5),
    separator=st.sampled_from([",", ", ", " ", "x", " x ", "×", " × ", "，", "*", ";", "\t"]),
    frame=st.sampled_from(["{}", "({})", "[{}]", "torch.Size([{}])", " '{}' ", "（{}）"]),  # noqa: RUF001
    name=st.sampled_from([None, "x", "attention_mask"]),
)
def test_every_way_of_typing_a_shape(dims, separator, frame, name):
    text = frame.format(separator.join(map(str, dims)))
    if name:
        text = f"{name}={text.strip(chr(39) + ' ')}"
    assert parse_spec(text) == InputSpec(tuple(dims), None, name)


@pytest.mark.parametrize(
    ("text", "dims"),
    [
        ("()", ()),
        ("[]:long", ()),
        ("(8,)", (8,)),
        ("batch,max_len,512", ("batch", "max_len", 512)),
        ("batch max_len", ("batch", "max_len")),
        ("bx3xhxw", ("b", 3, "h", "w")),
        ("4X3X8", (4, 3, 8)),
        ("Nx,Ny", ("Nx", "Ny")),
        ("4,50_000", (4, 50_000)),
    ],
)
def test_less_usual_shapes(text, dims):
    assert parse_spec(text).dims == dims


@pytest.mark.parametrize("alias", _ALIASES)
def test_dtypes_mean_what_they_mean_in_torch(alias):
    dtype = getattr(torch, parse_spec(f"2:{alias.upper()}").dtype)
    if isinstance(same_name := getattr(torch, alias, None), torch.dtype):
        assert dtype == same_name


@pytest.mark.parametrize("dtype", ["torch.long", " Long", "np.int64", "torch.LongTensor"])
def test_dtype_spellings(dtype):
    assert parse_spec(f"2:{dtype}").dtype == "int64"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no sizes"),
        ("4,-3", "-3 is negative"),
        ("-1,3", "a name such as B"),
        ("(None, 3)", "a name such as B"),
        ("4,8.5", "8.5 is not a whole number"),
        ("4,,3", "missing"),
        ("32,28*28", "multiply"),
        ("(4,3", "brackets"),
        ("(4,3),(4,3)", "each input on its own"),
        ("8,128,int64", "after a colon"),
        ("4:flaot", "did you mean float"),
        ("4:", "choose from"),
        ("9999999999,9999999999", "too large"),
        ("9" * 5000, "too large"),
        (",".join("1" * 65), "limit is 64"),
    ],
    ids=lambda value: value[:20],
)
def test_refusals_name_the_cause(text, cause):
    with pytest.raises(CannotCheckError, match=cause):
        parse_spec(text)
