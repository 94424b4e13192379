"""The parts that watch one run of a script, put together."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from shapecheck import integrations
from shapecheck.cost.time.work import Tf32
from shapecheck.dry_run import absent_data, loaders, parallel, processes, schedulers
from shapecheck.dry_run.loops.cursors import Surroundings
from shapecheck.dry_run.loops.hooks import Hooks
from shapecheck.dry_run.loops.libraries import Libraries
from shapecheck.dry_run.loops.loop import Shortening
from shapecheck.dry_run.loops.rewrite import rewrite
from shapecheck.dry_run.loops.variables import Advancing, Finder, Limits
from shapecheck.dry_run.request import BranchSide, Request
from shapecheck.dry_run.session import DryRunSession
from shapecheck.dry_run.training import Training
from shapecheck.ir.sites import OWNERS, USER

_REAL_CALLS_PER_WORK = 8  # a real call on data costs far less than a traced one
_LOSS_DECAY = 0.02


class Run:
    """A session, with all that turns a training script's doings into its events."""

    def __init__(self, request: Request) -> None:
        options = request.options
        self.request = request
        self.session = session = DryRunSession(options.device, options.gpu, options.devices)
        session.state.guess_differently(request.second_guess)
        self.recording = session.recording
        self.training = Training(session)
        self._shortening = shortening = Shortening(
            self.recording,
            Finder(self._is_watched, Limits(), lambda: list(session.new_modules.values())),
            self._work,
            lambda: session.model_events,
            self._counters,
            request.budget,
            request.extra_turns,
        )
        around = partial(Surroundings, self._work, lambda: self.loaders.dropping())
        self.hooks = Hooks(session, shortening, around, request.forced)
        self.loaders: loaders.Loaders = loaders.Loaders(session, self.hooks.observe)
        self.schedulers = schedulers.Schedulers(self.training, self.hooks.observe)
        self.libraries = Libraries(self.hooks.sites)
        self.absent_data = absent_data.AbsentData(session, request.inputs)
        if not request.extra_turns:  # a second run must not repeat a mistake that a repeat made
            session.repeats.are_allowed = self._is_long
        self.recording.current_turn = self.hooks.turn
        # A loss that never fell would set off early stopping, and hide the later epochs.
        session.state.scale_of_guesses = lambda: 1 / (1 + _LOSS_DECAY * self.training.steps)

    @contextmanager
    def watching(self) -> Iterator[None]:
        with (
            self.session.running(),
            self.training.watching(),
            schedulers.PATCHES.applied(self.schedulers),
            loaders.PATCHES.applied(self.loaders),
            absent_data.PATCHES.applied(self.absent_data, unless=lambda: self.session.paused),
            integrations.applied(self.session, True, [processes.PATCHES, parallel.PATCHES]),
            self.libraries.rewritten(),
        ):
            yield

    def rewrite(self, tree: ast.Module, file: str) -> ast.Module:
        return rewrite(self.hooks.sites, self.absent_data.wrap(tree, file), file)

    def finish(self) -> None:
        self.session.gradients.note_changes()
        self.recording.allocations.close()
        self.tf32 = Tf32.current()  # as the script has set it

    def branches_taken(self) -> frozenset[BranchSide]:
        branches = self.hooks.sites.branches
        return frozenset((b.file, b.line, side) for b in branches for side in b.taken)

    def _work(self) -> int:
        session = self.session
        on_data = session.recorder.real_calls + self.loaders.samples + self.hooks.turns
        return len(session.state.calls) + session.state.aten_calls + on_data // _REAL_CALLS_PER_WORK

    def _is_long(self) -> bool:
        return self._work() > self.request.budget or self._shortening.has_skipped

    def _counters(self) -> list[Advancing]:
        return [*self.schedulers.schedules.values(), *self.loaders.open]

    def _is_watched(self, file: str) -> bool:
        """Whether the variables of this file's code, and of its classes, follow a skip."""
        return file in self.libraries.files or (not file.startswith("<") and OWNERS[file] is USER)
