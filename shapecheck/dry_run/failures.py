"""Decide whether what ended a script is its own error, or something that we cannot follow."""

from __future__ import annotations

import dis
import re
from collections.abc import Callable, Iterator
from itertools import product

from shapecheck import sandbox
from shapecheck.dry_run.absent_data import advice
from shapecheck.dry_run.loaders import ENDS_A_LOADER
from shapecheck.dry_run.loops.comparisons import Branch
from shapecheck.dry_run.request import BranchSide, Stop
from shapecheck.dry_run.run import Run
from shapecheck.errors import CannotCheckError
from shapecheck.ir.events import Backward, Forward, RepeatedForward, Saved, Skip
from shapecheck.ir.graph import Failure
from shapecheck.ir.recording import Turn
from shapecheck.ir.sites import Site, is_raise, raising_sites
from shapecheck.load.error_messages import explain
from shapecheck.rules import source
from shapecheck.trace.recorder import FAILED_CALL
from shapecheck.trace.retries import why_untrustworthy
from shapecheck.trace.session import FAILED_SCOPE
from shapecheck.trace.state import CannotFollow

_LACKS = (LookupError, AssertionError, NameError, FileNotFoundError, ArithmeticError)
_ADDRESS = re.compile(r"0x[0-9a-f]+|/tmp\S+")  # these differ from one run to the next


def failure_of(error: BaseException | None, run: Run, output: Callable[[], str]) -> Failure | None:
    """None if the script ran to its end. Raises `CannotCheckError` if there can be no verdict."""
    has_begun = any(isinstance(event, Forward | Backward) for event in run.recording.events)
    if error is None or (isinstance(error, SystemExit) and not error.code):
        if lack := run.absent_data.unanswered():
            raise _cannot_follow(lack, f"`-i` stands in only for a DataLoader's data ({lack})")
        if not has_begun:
            raise CannotCheckError(_nothing_ran(run, output()))
        return None
    if isinstance(error, CannotCheckError):
        raise _cannot_follow(error, str(error)) if has_begun or run.recording.calls else error
    failure = _located(error, run)
    if isinstance(error, SystemExit) and not has_begun:
        said = error.code if isinstance(error.code, str) else output()
        raise _cannot_follow(error, f"it exits before it runs a model, and says:\n{said}")
    if reason := _why_not_its_own(error, failure, run):
        raise _cannot_follow(error, reason)
    return failure


def _located(error: BaseException, run: Run) -> Failure:
    """A library may restate torch's complaint, or exit because of it."""
    cause = error.__cause__ or (error.__context__ if isinstance(error, SystemExit) else None)
    error = cause if cause and isinstance(error, SystemExit) else error
    call = vars(error).get(FAILED_CALL) or (cause and vars(cause).get(FAILED_CALL))
    scope = call.scope if call else vars(error).get(FAILED_SCOPE, run.session.recorder.scope)
    stack = raising_sites(error)
    phase = "loss"
    if any(site.code.co_name == "_call_model" for site in stack):
        phase = "forward"
    elif any(site.code.co_name == "_on_backward" for site in stack) and call is None:
        phase = "backward"
    return Failure(error, phase, scope, call, stack)  # type: ignore[arg-type]


def _why_not_its_own(error: BaseException, failure: Failure, run: Run) -> str | None:
    if isinstance(error, CannotFollow):
        return str(error)
    error = failure.error
    if isinstance(error, RecursionError):
        return "it recurses without end"
    if isinstance(error, EOFError):
        return "it waits for an answer at a prompt"
    if isinstance(error, ImportError | MemoryError | SyntaxError) or _lacks_a_file(failure, run):
        return sandbox.refusal(error) or _needs(error)
    if run.absent_data.says_absent(error):
        return f"it needs a file that is not here ({_needs(error)})\n{advice()}"
    if reason := sandbox.refusal(error) or _restated_refusal(error):
        return reason if run.session.model_events else f"{reason}\n{advice()}"
    if run.absent_data.has_missed_a_path and not run.session.model_events and failure.call is None:
        return f"it fails after looking for a path that is not here ({_needs(error)})\n{advice()}"
    box = sandbox.current()
    if box and box.programs and not run.session.model_events and failure.call is None:
        return f"it fails ({_needs(error)}) after `{box.programs[-1]}`, which ran in the sandbox"
    return why_untrustworthy(failure)


def _restated_refusal(error: BaseException) -> str | None:
    """A library may catch the sandbox's refusal, and raise an error of its own later."""
    box = sandbox.current()
    return next((reason for reason in box.refusals if reason in str(error)), None) if box else None


def _lacks_a_file(failure: Failure, run: Run) -> bool:
    """A missing folder to write to is the script's mistake, and so is a checkpoint's wrong name."""
    if not isinstance(failure.error, OSError):
        return False
    if not isinstance(failure.error, FileNotFoundError):
        return True
    names = {site.code.co_name for site in failure.stack}
    loads_its_own = "_open_file_like" in names and run.recording.of_kind(Saved)
    return not (loads_its_own or vars(failure.error).get("was_writing"))


def _needs(error: BaseException) -> str:
    text = explain(error).partition("\n")[0]
    if isinstance(error, FileNotFoundError):
        return f"it needs a file that is not here ({text})\n{advice()}"
    return text


def _cannot_follow(error: BaseException, reason: str) -> CannotCheckError:
    places = explain(error).partition("\n  --> ")[2]
    where = f"\n  --> {places}" if places else ""
    return CannotCheckError(f"cannot follow the script: {reason}{where}")


def _nothing_ran(run: Run, output: str) -> str:
    said = f"\nIt printed:\n{output}" if output else ""
    return (
        f"{run.request.script} ran to its end without calling a model, so nothing was checked. "
        f"Does it need arguments? To check a model on its own, use `shapecheck FILE:MODEL`{said}"
    )


def stop_of(failure: Failure, run: Run) -> Stop:
    error, events = failure.error, run.recording.events
    users = [site for site in failure.stack if site.is_users]
    lines = {(site.file, site.line) for site in users}
    branches = run.hooks.sites.branches
    message = _ADDRESS.sub("…", str(error).strip().partition("\n")[0])
    return Stop(
        text=f"{type(error).__name__}{f' at {users[0]}' if users else ''}: {message}",
        progress=run.session.model_events,
        branches=frozenset(
            (branch.file, branch.line, side)
            for branch in branches
            for side in branch.taken
            if not branch.raises[side]
            and any((branch.file, x) in lines for x in branch.lines[side])
        ),
        may_be_for_lack=_reads_a_short_list(users, run)
        or (
            failure.call is None
            and not (isinstance(error, IndexError) and run.hooks.has_run_off_a_table)
            and _may_be_for_lack(error, failure.stack[0])
        ),
        after_skip=any(isinstance(event, Skip | RepeatedForward) for event in events),
        after_guess=bool(run.recording.guesses) and not _is_beyond_guessing(failure),
        untaken=frozenset(_worth_taking(branches, isinstance(error, FileNotFoundError))),
        is_guessed_check=_follows_a_guessed_condition(failure.stack[0], run),
    )


def _follows_a_guessed_condition(site: Site, run: Run) -> bool:
    """Whether it is a `raise` or an `assert`, and its function has just read such a condition."""
    guess = run.recording.guesses[-1] if run.recording.guesses else None
    if not (guess and guess.kind == "branch" and guess.call is run.recording.calls[-1]):
        return False
    return is_raise(site) and guess.call.site is not None and guess.call.site.code is site.code


def _worth_taking(branches: list[Branch], lacks_a_file: bool) -> Iterator[BranchSide]:
    """The sides that a guess has avoided. A file may be written in only part of a side that ran."""
    unreached = {
        (branch.file, line)
        for branch in branches
        for side in {True, False} - branch.taken
        for line in branch.lines[side]
    }
    for branch, side in product(branches, (True, False)):
        is_partly_run = any((branch.file, line) in unreached for line in branch.lines[side])
        is_avoided = side not in branch.taken or (lacks_a_file and is_partly_run)
        if branch.rests_on_guess and is_avoided and not (branch.raises[side] or branch.jumps[side]):
            yield branch.file, branch.line, side


def stop_for_refusal(error: BaseException | None, run: Run) -> Stop | None:
    """A file that is not there may be one that a skipped turn or an untaken branch writes."""
    return stop_of(_located(error, run), run) if isinstance(error, FileNotFoundError) else None


def _may_be_for_lack(error: BaseException, site: Site) -> bool:
    """Whether an item, a file or an assignment that never came could cause it."""
    if isinstance(error, KeyError):
        key = error.args[0] if error.args else None
        return not isinstance(key, str) or (any(map(str.isdigit, key)) and site.is_users)
    if isinstance(error, StopIteration):  # a loader is as long after a skip as without it
        return not vars(error).get(ENDS_A_LOADER)
    is_a_guard = site.is_users and is_raise(site)
    is_misspelt = type(error) is NameError and error.name not in _assigned_in(site)
    return is_a_guard or "NoneType" in str(error) or (isinstance(error, _LACKS) and not is_misspelt)


def _reads_a_short_list(sites: list[Site], run: Run) -> bool:
    """One that a shortened loop fills in turns that cannot be foretold, as at an episode's end."""
    shortened = {loop.site for loop in run.hooks.loops if loop.turns_skipped or loop.is_cut_off}
    short = {
        name
        for branch in run.hooks.sites.branches
        if all(comparison.is_unpredicted for comparison in branch.comparisons)
        and any(x.file == branch.file and x.line < branch.line <= x.end_line for x in shortened)
        for name in branch.fills
    }
    return any(short.intersection(re.findall(r"\w+", source.text_at(site))) for site in sites)


def _assigned_in(site: Site) -> set[str]:
    stores = (op for op in dis.get_instructions(site.code) if op.opname.startswith("STORE_"))
    return {op.argval for op in stores}


def _is_beyond_guessing(failure: Failure) -> bool:
    """No value could give an object another type, or a graph another shape."""
    is_about_types = isinstance(failure.error, TypeError | AttributeError)
    return failure.phase == "backward" or (is_about_types and "NoneType" not in str(failure.error))


def turn_of(failure: Failure, run: Run) -> Turn | None:
    """Its loops have been left by now. They are those whose lines the traceback passes through."""
    latest = run.hooks.latest_turn
    lines = [(site.file, site.line) for site in failure.stack]
    for turn in reversed(latest.lineage() if latest else ()):
        loop = turn.loop.site
        if any(file == loop.file and loop.line <= line <= loop.end_line for file, line in lines):
            return turn
    return None
