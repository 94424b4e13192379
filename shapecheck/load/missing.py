"""What stands for the result of a statement that could not run."""

from __future__ import annotations

import traceback
from typing import Any, NoReturn, cast

from shapecheck.errors import CannotCheckError

OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()
_USES = """bool int float index neg round str format len iter next contains getitem setitem
call eq ne lt le gt ge enter exit fspath mro_entries setattr""".split()


class MissingError(CannotCheckError):
    """The code used a missing value. `cause` is what first went wrong."""

    def __init__(self, message: str, cause: BaseException) -> None:
        super().__init__(message)
        self.cause = cause


class Missing:
    """It can be stored and passed on, as a data loader is to a trainer. Any use of it raises."""

    _message: str
    _cause: BaseException

    def __init__(self, message: str, cause: BaseException) -> None:
        vars(self).update(_message=message, _cause=cause)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # libraries probe any object for these
            raise AttributeError(name)
        self._refuse()

    def __repr__(self) -> str:
        return "<missing>"

    def __deepcopy__(self, memo: object) -> Missing:
        return self

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise MissingError(self._message, self._cause)


for _name in (*_USES, *OPERATORS, *(f"r{name}" for name in OPERATORS)):
    setattr(Missing, f"__{_name}__", Missing._refuse)


def require(value: Any) -> None:
    if issubclass(type(value), Missing):  # `isinstance` would wake a lazy proxy
        value._refuse()


def first_cause(error: BaseException) -> BaseException:
    """The failure behind the missing value that this error is about; or else the error itself."""
    if isinstance(error, MissingError):
        return error.cause
    # Native code reports a wrong type, and asks no further.
    kinds: list[type] = [Missing, *Missing.__subclasses__()]
    signs = [*(kind.__name__ for kind in kinds), "invalid combination of arguments"]
    if any(sign in str(error) for sign in signs):
        for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
            names = (*frame.f_code.co_varnames, *frame.f_code.co_names)
            for value in (frame.f_locals.get(name, frame.f_globals.get(name)) for name in names):
                if type(value) in kinds:
                    return cast(Missing, value)._cause
    return error
