"""Take a script's own work off the books: it mentions the model, but does not make it."""

from __future__ import annotations

import ast
import builtins

from shapecheck.load import syntax
from shapecheck.load.outline import Step
from shapecheck.load.source import Source


def discount_work(steps: list[Step], source: Source) -> None:
    """Trim what each step is taken to write, so that no name leads to training or evaluation."""
    for step in steps:
        looped = step.inner if isinstance(step.node, syntax.Loop) else []
        step.is_work = any(part.effects.trains for part in (step, *looped))
    for step in steps:
        _discount_step(step, steps, source)
        _discount_loops(step, steps)


def _discount_step(step: Step, steps: list[Step], source: Source) -> None:
    if step.effects.trains and not _fits_an_estimator(step, source):
        _discount_training(step, source)
    elif handed_back := _handed_back(step, source):
        step.binds -= handed_back
    elif _reloads_what_was_saved(step, steps):
        step.binds = set()
    elif _sizes_lazy_layers(step, steps, source):
        step.changes |= syntax.called(step.node) & _made_before(step, steps)


def _discount_training(step: Step, source: Source) -> None:
    rebound = step.binds & step.reads  # model = train(model)
    step.binds -= rebound
    step.changes &= step.effects.rebuilds
    if _returns_a_new_object(step, source):
        step.changes |= rebound
    if step.changes:
        step.refusal = "this call changes the model's layers, but also trains it"
        step.reads = set()


def _discount_loops(step: Step, steps: list[Step]) -> None:
    for loop in step.loops:
        if loop.is_work:
            # Only what the loop alone makes is taken from it, as in one model for each fold.
            older = _made_before(loop, steps)
            step.binds -= older
            step.changes -= older
        elif step.changes and not step.effects.rebuilds:
            step.changes -= _models_run_by(loop)


def _made_before(step: Step, steps: list[Step]) -> set[str]:
    return {name for other in steps[: step.index] for name in other.binds}


def _models_run_by(loop: Step) -> set[str]:
    """The names on which a loop calls `model(x)` or `model.eval()`, as an evaluation loop does."""
    called = syntax.called(*(step.node for step in loop.inner))
    run = {name.removesuffix(".train").removesuffix(".eval") for name in called}
    return run - {name for step in (loop, *loop.inner) for name in step.binds}


def _returns_a_new_object(step: Step, source: Source) -> bool:
    """Whether a function that the step calls ends in `return Wrapper(model)` or the like."""
    return any(
        isinstance(node, ast.Return)
        and isinstance(node.value, ast.Call)
        and syntax.called_name(node.value)[:1].isupper()
        for defined in filter(None, map(source.resolve, syntax.called(step.node)))
        for node in syntax.statements(defined.node.body)
    )


def _fits_an_estimator(step: Step, source: Source) -> bool:
    """`encoder.fit(labels)` is no training run if the file goes on to read `encoder.classes_`."""
    fitted = {
        name.removesuffix(".fit") for name in syntax.called(step.node) if name.endswith(".fit")
    }
    return bool(fitted) and any(
        syntax.dotted(node.value) in fitted
        and node.attr.endswith("_")
        and not node.attr.startswith(("_", "requires_grad"))
        for node in source.attributes
    )


def _handed_back(step: Step, source: Source) -> set[str]:
    """`model, loader = library.prepare(model, loader)` only readies them for training."""
    match step.node:
        case ast.Assign(targets=[ast.Tuple()], value=ast.Call() as call):
            is_own = source.resolve(syntax.dotted(call.func)) is not None
            if not is_own and syntax.called_name(call) in ("prepare", "setup", "initialize"):
                return step.binds & set(map(syntax.dotted, call.args))
    return set()


def _reloads_what_was_saved(step: Step, steps: list[Step]) -> bool:
    """`model = torch.load(path)` after `torch.save(model, path)` or a training loop."""
    if "torch.load" not in syntax.called(step.node):
        return False
    earlier = steps[: step.index]
    saved = {
        syntax.dotted(call.args[0])
        for other in earlier
        for call in syntax.calls(other.node)
        if syntax.dotted(call.func) == "torch.save" and call.args
    }
    trained = {
        name for other in earlier if other.top.is_work or other.is_work for name in other.reads
    }
    return step.binds <= (saved | trained) & _made_before(step, steps)


def _sizes_lazy_layers(step: Step, steps: list[Step], source: Source) -> bool:
    """`model(torch.zeros(1, 3, 32, 32))`, the dry run that gives lazy layers their sizes."""
    called = syntax.called(step.node) - source.definitions.keys() - source.imports.keys()
    if step.loops or not any(name.isidentifier() and name not in vars(builtins) for name in called):
        return False
    if not any(node.attr.startswith("Lazy") for node in source.attributes):
        return False
    feeding = [step, *(other for other in steps[: step.index] if other.binds & step.reads)]
    dummies = {f"torch.{name}" for name in ("zeros", "ones", "rand", "randn", "randint", "empty")}
    return any(syntax.called(other.node) & dummies for other in feeding if not other.inner)
