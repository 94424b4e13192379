"""Refuse a loop that has no end in sight, long before the limit on calls would.

A loop over a range or a tensor ends, however long it is. So does a `while` whose counter moves. One
that has run for seconds, while nothing that its exits test has changed, is taken to be endless.
"""

from __future__ import annotations

import ast
import ctypes
import itertools
import linecache
import sys
import threading
from collections.abc import Iterator, Sized
from functools import lru_cache
from inspect import isgenerator, isgeneratorfunction
from time import process_time
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch import Tensor

from shapecheck.ir.sites import LIBRARY, OWNERS, USER
from shapecheck.trace.isolation.places import attributes_of
from shapecheck.trace.state import CannotFollow

SECONDS_BETWEEN_LOOKS = 0.5  # of CPU time
PATIENCE = 3  # looks that see a loop go round, and get no nearer to its end

_ENDLESS = (itertools.count, itertools.cycle, itertools.repeat)
_ENDLESS_NAMES = frozenset(kind.__name__ for kind in _ENDLESS)
Loop = ast.While | ast.For


class EndlessLoop(CannotFollow):
    """Raised in the checking thread, wherever it is."""

    def __str__(self) -> str:
        return "a loop may never end: it has run for seconds, and nothing that it tests has changed"


class _Look(NamedTuple):
    """One loop at one time."""

    tested: list[Any]  # what its exits depend on
    counters: list[int]  # of the `for` loops within it
    callee: FrameType | None
    stalls: int = 0

    def after(self, earlier: _Look | None) -> _Look:
        if earlier is None or self.tested != earlier.tested:
            return self
        is_in_same_call = self.callee is not None and self.callee is earlier.callee
        may_be_same_turn = is_in_same_call or self.counters > earlier.counters
        return self._replace(stalls=earlier.stalls + (not may_be_same_turn))


class LoopWatch:
    """Watches the loops that run within its `with` block.

    It looks from a thread of its own, as a loop may call nothing that shapecheck sees. That costs
    more than a small check, so it starts only if the model's code has such a loop.
    """

    def __init__(self) -> None:
        self._is_needed = False
        self._root: FrameType | None = None
        self._watcher: threading.Thread | None = None

    def notice(self, code: CodeType) -> None:
        """This code may run."""
        if not self._is_needed and _may_loop_without_end(code):
            self._is_needed = True
            self._start()

    def __enter__(self) -> None:
        self._root, self._watched = sys._getframe(1), threading.get_ident()
        self._start()

    def _start(self) -> None:
        if self._is_needed and self._root:
            self._stalled: dict[tuple[FrameType, Loop], _Look] = {}
            self._done = threading.Event()
            self._watcher = threading.Thread(target=self._watch, name="shapecheck", daemon=True)
            self._watcher.start()

    def __exit__(self, *exception: object) -> None:
        if self._watcher:
            self._done.set()
            self._watcher.join()
        self._root, self._stalled = None, {}

    def _watch(self) -> None:
        last_look = process_time()
        while not self._done.wait(SECONDS_BETWEEN_LOOKS / 4):
            if process_time() - last_look >= SECONDS_BETWEEN_LOOKS:
                last_look = process_time()
                if self._sees_a_stalled_loop() and not self._done.is_set():
                    interrupt = ctypes.pythonapi.PyThreadState_SetAsyncExc
                    interrupt(ctypes.c_ulong(self._watched), ctypes.py_object(EndlessLoop))

    def _sees_a_stalled_loop(self) -> bool:
        before, self._stalled = self._stalled, {}
        frame: FrameType | None = sys._current_frames()[self._watched]
        callee = None
        while frame is not None and frame is not self._root:
            for loop in _open_ended_loops(frame):
                tested = [_progress(_value_of(name, frame)) for name in _tested_names(loop)]
                look = _Look(tested, _counters(loop, frame), callee)
                self._stalled[frame, loop] = look.after(before.get((frame, loop)))
            frame, callee = frame.f_back, frame
        return any(look.stalls >= PATIENCE for look in self._stalled.values())


@lru_cache(maxsize=4096)
def _may_loop_without_end(code: CodeType) -> bool:
    """A quick look at its text, which errs on the side of yes."""
    last = max(filter(None, (line for _, _, line in code.co_lines())), default=0)
    linecache.checkcache(code.co_filename)
    lines = linecache.getlines(code.co_filename)[code.co_firstlineno : last]
    starts = (line.lstrip() for line in lines)
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    has_endless_iterator = not _ENDLESS_NAMES.isdisjoint(code.co_names)
    return any(
        start.startswith("while") or (has_endless_iterator and start.startswith("for "))
        for start in starts
    ) or any(map(_may_loop_without_end, nested))


def _open_ended_loops(frame: FrameType) -> Iterator[Loop]:
    file = frame.f_code.co_filename
    if OWNERS[file] in (USER, LIBRARY):
        line, first = frame.f_lineno or 0, frame.f_code.co_firstlineno
        for loop in _loops_in("".join(linecache.getlines(file, frame.f_globals))):
            is_inside = first <= loop.lineno <= line <= (loop.end_lineno or 0)
            if is_inside and _is_open_ended(loop, frame):
                yield loop


def _counters(loop: Loop, frame: FrameType) -> list[int]:
    inner = (node for node in ast.walk(loop) if isinstance(node, ast.For) and node is not loop)
    names = (part for node in inner for part in ast.walk(node.target) if isinstance(part, ast.Name))
    return [value for name in names if type(value := _value_of(name, frame)) is int]


@lru_cache(maxsize=64)
def _loops_in(source: str) -> list[Loop]:
    try:
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, Loop)]
    except SyntaxError:  # the file has been edited since it was loaded
        return []


def _is_open_ended(loop: Loop, frame: FrameType) -> bool:
    if isinstance(loop, ast.While):
        return True
    over = loop.iter
    if isinstance(over, ast.Call) and ast.unparse(over.func) == "enumerate" and over.args:
        over = over.args[0]
    source = _value_of(over.func if isinstance(over, ast.Call) else over, frame)
    if source is itertools.repeat:
        return isinstance(over, ast.Call) and len(over.args) + len(over.keywords) == 1
    if isgenerator(source) or isgeneratorfunction(source):
        return _yields_for_ever(source.gi_code if isgenerator(source) else source.__code__)
    return any(source is kind for kind in _ENDLESS) or type(source) in _ENDLESS[:2]


def _yields_for_ever(generator: CodeType) -> bool:
    """Whether it has a `while True` with no way out."""
    lines = {line for _, _, line in generator.co_lines()}
    return any(
        isinstance(loop, ast.While)
        and isinstance(loop.test, ast.Constant)
        and not any(isinstance(part, (ast.Break, ast.Return, ast.Try)) for part in ast.walk(loop))
        for loop in _loops_in("".join(linecache.getlines(generator.co_filename)))
        if loop.lineno in lines
    )


def _tested_names(loop: Loop) -> list[ast.expr]:
    """The variables in the loop's condition, and in those that guard a way out of it."""
    tests = [loop.test] if isinstance(loop, ast.While) else []
    for node in ast.walk(loop):
        exits = (ast.Break, ast.Return)
        if isinstance(node, ast.If) and any(isinstance(part, exits) for part in ast.walk(node)):
            tests.append(node.test)
    parts = (part for test in tests for part in ast.walk(test))
    return [part for part in parts if isinstance(part, (ast.Name, ast.Attribute))]


def _value_of(name: ast.expr, frame: FrameType) -> Any:
    """A variable or its attribute, read without running any of the user's code."""
    if isinstance(name, ast.Attribute):
        return (attributes_of(_value_of(name.value, frame)) or {}).get(name.attr)
    if isinstance(name, ast.Name):
        return frame.f_locals.get(name.id, frame.f_globals.get(name.id))
    return None


def _progress(value: Any, depth: int = 1) -> Any:
    """What changes as a loop nears its end: a number, a length, or an object that holds those."""
    if isinstance(value, Tensor):
        return value.shape
    if isinstance(value, (int, float)):
        return repr(value)
    if isinstance(value, Sized) and type(value).__module__ in ("builtins", "collections"):
        return len(value)
    parts = list((attributes_of(value) or {}).values()) if depth else ()
    return [_progress(part, depth - 1) for part in parts]
