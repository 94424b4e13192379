"""Tell what the sandbox refused from what the user's code got wrong."""

from __future__ import annotations

import errno
import re

# How the C library, Rust and SQLite word the kernel's refusal, in errors of no common type.
_DENIED = re.compile(r"Permission denied|os error 13\b|readonly database|unable to open database")


class RefusedError(PermissionError):
    """The code asked for something that a check does not do. Its message stands alone."""


def refusal(error: BaseException) -> str | None:
    """Why the sandbox stopped the code, if this error or one of its causes is its doing."""
    causes = _causes(error)
    if refused := next((cause for cause in causes if isinstance(cause, RefusedError)), None):
        return str(refused)
    for cause in causes:
        if getattr(cause, "errno", None) == errno.EACCES or _DENIED.search(str(cause)):
            return f"a check lets nothing change a file or use the network ({cause})"
    return None


def _causes(error: BaseException | None) -> list[BaseException]:
    found: list[BaseException] = []
    while error is not None and error not in found:
        found.append(error)
        error = error.__cause__ or error.__context__
    return found
