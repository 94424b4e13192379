"""Input specs as people type them: `[name=]dims[:dtype]`."""

from __future__ import annotations

import math
import re
import unicodedata
from dataclasses import dataclass

from shapecheck.errors import CannotCheckError
from shapecheck.support.spelling import suggestion

MAX_RANK = 64
MAX_ELEMENTS = 2**59  # the size in bytes must fit in an int64, for the widest dtype too

# Each dtype by torch's name for it, with the other names that people use.
_DTYPES = {
    "float32": "float fp32 f32 single",
    "float64": "double fp64 f64",
    "float16": "half fp16 f16",
    "bfloat16": "bfloat bf16",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
    "int64": "long i64",
    "int32": "int i32",
    "int16": "short i16",
    "int8": "char i8",
    "uint8": "byte u8",
    "uint16": "u16",
    "uint32": "u32",
    "uint64": "u64",
    "bool": "boolean bool_",
    "complex64": "cfloat complex c64",
    "complex128": "cdouble c128",
}
_ALIASES = {alias: name for name, others in _DTYPES.items() for alias in (name, *others.split())}

KEYWORD = re.compile(r"([^\W\d]\w*(?:\.\w+|\[\d+\])*)\s*=(.*)", re.DOTALL)
_BRACKETS = re.compile(r"(?:(?:torch\.)?Size)?(?:\((.*)\)|\[(.*)\])", re.DOTALL)
_SEPARATOR = re.compile(r"\s*[,;、×✕*]\s*|\s+")
# Between digits and capitals an x means "times" (Bx3xHxW); within a word (max_len) it does not.
_TIMES = re.compile(r"(?<=[0-9A-Z])x(?=[0-9A-Z-])|(?<=[0-9])X(?=[0-9])|(?<=\w)\s+[xX]\s+(?=[\w-])")
_SHORT_PRODUCT = re.compile(r"(?:\d+|[a-wyzA-WYZ])(?:[xX](?:\d+|[a-wyzA-WYZ]))+")


@dataclass(frozen=True)
class InputSpec:
    """One input tensor, described by its shape."""

    dims: tuple[int | str, ...]  # a string is a named dimension
    dtype: str | None = None  # torch's canonical name, without the prefix: "float32"
    name: str | None = None  # the keyword by which `forward` gets it; `state.0` is a part of one


def parse_spec(text: str) -> InputSpec:
    """Read `32,3,32,32`, `mask=(8, 128):bool`, `Bx3xHxW` and the like."""
    # NFKC turns full-width digits and punctuation into ASCII.
    rest = unicodedata.normalize("NFKC", text).strip().strip("'\"‘’“”`").strip()  # noqa: RUF001
    name = None
    if keyword := KEYWORD.fullmatch(rest):
        name, rest = keyword.groups()
    shape, colon, dtype = rest.partition(":")
    try:
        return InputSpec(_parse_dims(shape.strip()), _parse_dtype(dtype) if colon else None, name)
    except ValueError as problem:
        raise CannotCheckError(f"cannot read the shape {text!r}: {problem}") from None


def _parse_dims(shape: str) -> tuple[int | str, ...]:
    if not shape:
        raise ValueError("it has no sizes; write them like 32,3,224,224, or () for a scalar")
    while brackets := _BRACKETS.fullmatch(shape):
        shape = (brackets[1] or brackets[2] or "").strip()
    if _SHORT_PRODUCT.fullmatch(shape):
        shape = re.sub("[xX]", ",", shape)
    elif "," not in shape:
        shape = _TIMES.sub(",", shape)
    elif "*" in shape:
        raise ValueError("it mixes commas and `*`; multiply the size out, as in 32,784")
    words = _SEPARATOR.split(shape.removesuffix(",").strip()) if shape else []
    if len(words) > MAX_RANK:
        raise ValueError(f"it has {len(words)} dimensions, and the limit is {MAX_RANK}")
    dims = tuple(map(_parse_size, words))
    if math.prod(size for size in dims if isinstance(size, int) and size) >= MAX_ELEMENTS:
        raise ValueError("it is too large: its size in bytes would overflow 64 bits")
    return dims


def _parse_size(word: str) -> int | str:
    if re.fullmatch(r"\d+(_\d+)*", word):
        return int(word) if len(word) < 40 else MAX_ELEMENTS
    if word in ("None", "?", "-1"):
        raise ValueError(f"{word} is not a size; give a number, or a name such as B")
    if word.lower().removeprefix("torch.") in _ALIASES:
        raise ValueError(f"{word} is a dtype, which goes after a colon, as in 8,128:{word}")
    if word.isidentifier():
        return word
    if not word:
        raise ValueError("a size is missing between two separators")
    if re.fullmatch(r"[-−–]\d+", word):
        raise ValueError(f"{word} is negative")
    if re.fullmatch(r"\d*\.\d+|\d+\.|\d+/\d+", word):
        raise ValueError(f"{word} is not a whole number")
    if re.search(r"[()\[\]]", word):
        raise ValueError("its brackets do not hold one shape; give each input on its own")
    raise ValueError(f"{word} is neither a whole number nor a name")


def _parse_dtype(text: str) -> str:
    word = re.sub(r"^(dtype=)?(torch\.(cuda\.)?|np\.|numpy\.)?|tensor$", "", text.strip().lower())
    if word in _ALIASES:
        return _ALIASES[word]
    hint = suggestion(word, _ALIASES, cutoff=0.6) or f"; choose from {', '.join(_DTYPES)}"
    raise ValueError(f"unknown dtype {text.strip()!r}{hint}")
