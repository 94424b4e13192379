"""Where in the source something happened, and whose source that is."""

from __future__ import annotations

import dis
import sys
import sysconfig
from collections.abc import Callable, Iterator
from functools import partial
from inspect import CO_OPTIMIZED
from itertools import islice
from pathlib import Path, PurePath
from types import CodeType, FrameType, TracebackType
from typing import Any, NamedTuple

import torch

USER, LIBRARY, TORCH, OURS, PYTHON = "user", "library", "torch", "ours", "python"

_PACKAGE = Path(__file__).parent.parent
_ROOTS = ((OURS, _PACKAGE), (TORCH, Path(torch.__file__).parent))
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_MODULE_BOUNDARY = str(_PACKAGE / "trace" / "session.py")
_PRECALL = dis.opmap.get("PRECALL")  # only Python 3.11 has it
_BYTES_TO_CALL = 4


class _Owners(dict[str, str]):
    def __missing__(self, filename: str) -> str:
        path = PurePath(filename)
        owner = next((name for name, root in _ROOTS if path.is_relative_to(root)), None)
        if owner is None and not {"site-packages", "dist-packages"}.isdisjoint(path.parts):
            owner = LIBRARY
        standard = filename.startswith("<frozen") or path.is_relative_to(_STANDARD_LIBRARY)
        self[filename] = owner = owner or (PYTHON if standard else USER)
        return owner


OWNERS = _Owners()  # by file name


class Site(NamedTuple):
    """One instruction. Its line and columns are worked out only when something is reported."""

    code: CodeType
    offset: int

    @property
    def file(self) -> str:
        return self.code.co_filename

    @property
    def is_users(self) -> bool:
        return OWNERS[self.file] == USER

    @property
    def line(self) -> int:
        lines = (line for start, end, line in self.code.co_lines() if start <= self.offset < end)
        return next(lines, None) or self.code.co_firstlineno

    @property
    def columns(self) -> tuple[int, int | None] | None:
        """The expression's UTF-8 offsets in its first line; no end if it runs on."""
        if sys.version_info < (3, 11):
            return None
        line, end_line, start, end = next(islice(self.code.co_positions(), self.offset // 2, None))
        return None if start is None else (start, end if line == end_line else None)

    def __str__(self) -> str:
        return f"{PurePath(self.file).name}:{self.line}"


# A named tuple's own constructor is Python code, and a site is made for every call.
_site: Callable[[tuple[CodeType, int]], Site] = partial(tuple.__new__, Site)


def _site_of(frame: FrameType) -> Site:
    """In a function that has run often, Python 3.11 calls `bool` or `abs` an instruction early."""
    code, offset = frame.f_code, frame.f_lasti
    return _site((code, offset + _BYTES_TO_CALL if code.co_code[offset] == _PRECALL else offset))


def current_site(frame: FrameType | None) -> Site | None:
    """The user's line within the running module's `forward`, or else a library's."""
    library = None
    while frame is not None:
        filename = frame.f_code.co_filename
        owner = OWNERS[filename]
        if owner is USER:
            return _site_of(frame)
        if owner is LIBRARY:
            library = library or _site_of(frame)
        elif filename == _MODULE_BOUNDARY:
            break
        frame = frame.f_back
    return library


def users_site(frame: FrameType | None) -> Site | None:
    """The innermost of the user's own lines that are running."""
    while frame is not None and OWNERS[frame.f_code.co_filename] is not USER:
        frame = frame.f_back
    return frame and _site_of(frame)


def variables_of(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13, a function's frame keeps the copy that it gives, and so its tensors."""
    own = frame.f_locals
    variables = dict(own)
    if type(own) is dict and frame.f_code.co_flags & CO_OPTIMIZED:
        own.clear()
    return variables


class _BuildingSites(tuple[Site, ...]):
    """They are kept on the module, which the user may copy or pickle. Code cannot be pickled."""

    def __deepcopy__(self, memo: object) -> _BuildingSites:
        return self

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return tuple, ()


def building_sites(frame: FrameType | None, module: object) -> tuple[Site, ...]:
    """The line that builds a module, and the few that led to it, innermost first."""
    sites: list[Site] = []
    while frame is not None and len(sites) < 4:
        code = frame.f_code
        if OWNERS[code.co_filename] in (USER, LIBRARY):
            is_own = (
                not sites and code.co_name == "__init__" and frame.f_locals.get("self") is module
            )
            if not is_own:
                sites.append(_site_of(frame))
        frame = frame.f_back
    return _BuildingSites(sites)


def is_raise(site: Site) -> bool:
    """Whether it is a `raise` or an `assert`, and no operation that failed."""
    return dis.opname[site.code.co_code[site.offset]] == "RAISE_VARARGS"


def raising_sites(error: BaseException) -> list[Site]:
    """An exception's whole stack, innermost first."""
    return [Site(tb.tb_frame.f_code, tb.tb_lasti) for tb in _entries(error.__traceback__)][::-1]


def _entries(traceback: TracebackType | None) -> Iterator[TracebackType]:
    while traceback is not None:
        yield traceback
        traceback = traceback.tb_next
