"""Word advice for where the user stands: the command line, or Python."""

from contextvars import ContextVar

IN_COMMAND = ContextVar("in_command", default=False)


def worded(command: str, library: str) -> str:
    return command if IN_COMMAND.get() else library
