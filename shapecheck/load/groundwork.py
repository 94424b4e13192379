"""The steps that run unasked: those that cost nothing, and those that no name leads to."""

from __future__ import annotations

import ast
import sys

from shapecheck.load import syntax
from shapecheck.load.outline import Step
from shapecheck.load.slicing import Slicer
from shapecheck.load.source import Source, imported_by, module_part

# Library state that decides how a model is found, and how it is built.
_SEARCH_SETTINGS = ("sys.path", "os.chdir", "site.addsitedir")
_BUILD_SETTINGS = (
    "os.environ",
    "sys.modules",
    "torch.set_default_dtype",
    "torch.set_default_tensor_type",
    "random.seed",
    "numpy.random.seed",
)
_DEFINING_OPERATORS = ("torch.library.", "torch.ops.load_library")
_PURE_CALLS = {"len", "int", "float", "sum", "min", "max", "list", "tuple", "dict", "sorted"}


def search_settings(slicer: Slicer) -> list[Step]:
    """The steps that change where imports and files are looked for."""
    return [step for step in slicer.steps if _sets(step, _SEARCH_SETTINGS, slicer.source)]


def groundwork(slicer: Slicer) -> list[Step]:
    acting = [step for step in slicer.steps if _acts_elsewhere(step, slicer.source)]
    return [*_free_steps(slicer), *acting, *_operator_definitions(slicer)]


def patched_attributes(step: Step, source: Source) -> list[ast.Attribute]:
    """The attributes of a library that a step replaces: `library.Block.forward = mine`."""
    targets = step.node.targets if isinstance(step.node, ast.Assign) else []
    return [
        target
        for target in targets
        if isinstance(target, ast.Attribute)
        and source.is_from_library(name := syntax.dotted(target))
        and not _starts_with(name, ("sys.", "torch.backends."), source)
    ]


def _free_steps(slicer: Slicer) -> set[Step]:
    """Definitions and constants, for code that finds them through `globals()` or a base class."""
    free: set[Step] = set()
    for step in slicer.steps:
        if not _is_cheap(step, slicer.source):
            continue
        costly = [need for need in slicer.needs(step) if need not in free]
        if isinstance(step.node, syntax.Definition):
            costly = [need for need in costly if not _imports_a_library(need, slicer.source)]
        if not costly:
            free.add(step)
    return free


def _is_cheap(step: Step, source: Source) -> bool:
    match node := step.node:
        case ast.Import() | ast.ImportFrom():
            full = node.names[0].name if isinstance(node, ast.Import) else imported_by(node)[0][1]
            if _imports_a_library(step, source):
                return full in sys.modules or module_part(full) in sys.modules
            return source.is_project_module(full) or any(map(source.resolve, step.binds))
        case ast.ClassDef():
            return all(_is_pure(member) for member in node.body if isinstance(member, ast.Assign))
        case ast.Assign() | ast.AnnAssign() | ast.If():
            return _is_pure(node) and not step.changes
    return isinstance(node, syntax.Function | ast.Try)


def _is_pure(node: ast.stmt) -> bool:
    return syntax.called(node) <= _PURE_CALLS


def _imports_a_library(step: Step, source: Source) -> bool:
    return isinstance(step.node, syntax.Import) and any(map(source.is_from_library, step.binds))


def _acts_elsewhere(step: Step, source: Source) -> bool:
    """Whether a step may matter to the model without writing any name that it reads."""
    if any(part.is_work for part in (*step.parents, step)):
        return False
    if isinstance(step.node, syntax.Import):
        is_star = not step.binds
        return is_star or _may_be_a_plugin(step.node, source)
    is_setting = _sets(step, _BUILD_SETTINGS, source) or patched_attributes(step, source)
    changes_another_file = not step.changes.isdisjoint(source.imports)
    called = _called(step.node)
    makes_unseen_names = called & {"globals", "exec"} and not step.binds
    return bool(
        (is_setting and not step.loops)
        or changes_another_file
        or makes_unseen_names
        or any(_registers(name, source) for name in called)
    )


def _may_be_a_plugin(node: syntax.Import, source: Source) -> bool:
    """Whether an import that nothing mentions could be there for what it registers."""
    (alias,) = node.names
    if not isinstance(node, ast.Import) or alias.asname or alias.name in sys.modules:
        return False
    package = alias.name.partition(".")[0]
    names = (node.id for node in ast.walk(source.tree) if isinstance(node, ast.Name))
    return not package.startswith("torch") and package not in names


def _registers(name: str, source: Source) -> bool:
    full = source.full_name(name)
    is_standard = (full or "").partition(".")[0] in sys.stdlib_module_names  # `atexit.register`
    return full is not None and not is_standard and "register" in syntax.words(name)


def _operator_definitions(slicer: Slicer) -> list[Step]:
    """The steps behind `torch.ops.mine.op`, which the model reaches without any global name."""
    steps = [step for step in slicer.steps if _defines_an_operator(step, slicer.source)]
    libraries = {name for step in steps for name in step.binds}
    return steps + [step for name in libraries for step in slicer.writers(name, None)]


def _defines_an_operator(step: Step, source: Source) -> bool:
    return any(_starts_with(name, _DEFINING_OPERATORS, source) for name in _called(step.node))


def _sets(step: Step, settings: tuple[str, ...], source: Source) -> bool:
    match step.node:
        case (
            ast.Expr(value=ast.Call(func=subject))
            | ast.Assign(targets=[ast.Subscript(value=subject)])
            | ast.Assign(targets=[subject])
            | ast.AugAssign(target=subject)
        ):
            return _starts_with(syntax.dotted(subject), settings, source)
    return False


def _starts_with(name: str, prefixes: tuple[str, ...], source: Source) -> bool:
    return (source.full_name(name) or "").startswith(prefixes)


def _called(node: ast.stmt) -> set[str]:
    """The dotted names that a statement calls, as decorators too."""
    decorators = getattr(node, "decorator_list", ())
    return syntax.called(node) | set(map(syntax.dotted, decorators))
