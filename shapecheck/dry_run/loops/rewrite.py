"""Make the loops and conditions in a file report to the hooks. Lines and columns stay the same."""

from __future__ import annotations

import ast
import builtins
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from shapecheck.dry_run.loops.comparisons import OPERATORS, Branch, Comparison
from shapecheck.ir.recording import LoopSite

HOOKS = "__shapecheck__"  # the builtin that rewritten code calls

N = TypeVar("N", bound=ast.AST)

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_CONSUMERS = frozenset("sum list tuple max min sorted extend mean fromiter".split())
_NEED_THEIR_FRAME = frozenset(["super", "locals", "vars", "eval", "exec"])
_EXITS = frozenset(["exit", "quit", "_exit"])


@dataclass
class Sites:
    """What the numbers in rewritten code stand for."""

    loops: list[LoopSite] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    branches: list[Branch] = field(default_factory=list)
    # For a library's `while` loops, a function of their variables.
    turns_left: dict[LoopSite, Callable[[Any], int | None] | None] = field(default_factory=dict)


def rewrite(sites: Sites, tree: ast.Module, file: str) -> ast.Module:
    rewritten: ast.Module = _Rewriter(sites, file).visit(tree)
    return ast.fix_missing_locations(rewritten)


class _Rewriter(ast.NodeTransformer):
    def __init__(self, sites: Sites, file: str) -> None:
        self.sites = sites
        self.file = file

    def visit_For(self, node: ast.For) -> ast.AST:
        if not _has(node.body, ast.Call, ast.Yield):
            return self.generic_visit(node)
        number, updates = self._add_loop(node, _stored(node.body) - _stored([node.target]))
        self.generic_visit(node)
        node.iter = _hook("loop", node.iter, number, node.iter)
        node.body[:0] = updates
        return node

    def visit_While(self, node: ast.While) -> ast.AST:
        """`for _ in endless: if not test: break`."""
        if node.orelse:
            return self.generic_visit(node)
        number, updates = self._add_loop(node, _stored([node.test, *node.body]))
        first = len(self.sites.comparisons)
        test = self._test(node.test)
        for comparison in self.sites.comparisons[first:]:
            comparison.ends_loop = comparison.precedes_turn = True
        leave = ast.copy_location(
            ast.If(ast.UnaryOp(ast.Not(), test), [ast.Break()], []), node.test
        )
        body = [*updates, leave, *map(self.visit, node.body)]
        unused = ast.Attribute(ast.Name(HOOKS, ast.Load()), "unused", ast.Store())
        return ast.copy_location(
            ast.For(unused, _hook("endless", node.test, number), body, []), node
        )

    def _add_loop(self, node: ast.stmt | ast.expr, names: set[str]) -> tuple[int, list[ast.stmt]]:
        """Also gives the statement through which a skip assigns to the loop's own variables."""
        yields = isinstance(node, ast.stmt) and _has([node], ast.Yield, ast.YieldFrom)
        end = node.end_lineno or node.lineno
        site = LoopSite(
            self.file, node.lineno, end, frozenset(names), yields, _ends_on_a_flag(node, names)
        )
        self.sites.loops.append(site)
        lines = [
            f"    if {x!r} in {HOOKS}.updates: {x} = {HOOKS}.updates.pop({x!r})" for x in names
        ]
        code = "\n".join([f"if {HOOKS}.updates:", *sorted(lines)]) if names else ""
        return len(self.sites.loops) - 1, [_placed(part, node) for part in ast.parse(code).body]

    def visit_ListComp(self, node: ast.ListComp) -> ast.AST:
        items = self._collected(node)
        return node if items is None else _hook("listed", node, items)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = _name_of(node.func)
        if name in _CONSUMERS and node.args and isinstance(node.args[0], ast.GeneratorExp):
            items = self._collected(node.args[0])
            given, node.args = node.args[0], node.args[1:]
            self.generic_visit(node)
            node.args.insert(0, items or given)
            return node
        self.generic_visit(node)
        if name == "forward":
            node.func = _hook("forward", node.func, node.func)
        if name == "append" and len(node.args) == 1 and not isinstance(node.args[0], ast.Starred):
            node.args = [_hook("kept", node, node.args[0])]
        return node

    def _collected(self, node: ast.ListComp | ast.GeneratorExp) -> ast.expr | None:
        """`collect(number, iterable, lambda items: (… for … in items))`, if it may be costly."""
        first, parts = node.generators[0], list(ast.walk(node))
        called = {_name_of(part.func) for part in ast.walk(node.elt) if isinstance(part, ast.Call)}
        is_movable = not first.is_async and not any(
            isinstance(part, ast.NamedExpr | ast.Await | ast.Yield)
            or (isinstance(part, ast.Name) and part.id in _NEED_THEIR_FRAME)
            for part in parts
        )
        self.generic_visit(node)
        if not (is_movable and called - vars(builtins).keys()):
            return None
        number, _ = self._add_loop(node, set())
        iterable, first.iter = first.iter, ast.Name(f"{HOOKS}items__", ast.Load())
        items = ast.copy_location(ast.GeneratorExp(node.elt, node.generators), node)
        parameters = ast.arguments([], [ast.arg(first.iter.id)], None, [], [], None, [])
        return _hook("collect", node, number, iterable, ast.Lambda(parameters, items))

    def visit_If(self, node: ast.If) -> ast.AST:
        branch = self._add_branch(node, node.body, node.orelse)
        match node.test:  # `if at == n: at = 0` is `at %= n`
            case ast.Compare(counter, [ast.Eq() | ast.GtE()], [limit]) if _resets(node, counter):
                node.test.comparators = [_hook("wraps", limit, _name_of(counter), limit)]
        leaves = _has([*node.body, *node.orelse], ast.Break, ast.Return) or any(branch.raises)
        node.test = self._decided(branch, node.test, leaves)
        node.body, node.orelse = [*map(self.visit, node.body)], [*map(self.visit, node.orelse)]
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        branch = self._add_branch(node, [], [ast.Raise()])
        node.test = self._decided(branch, node.test, leaves=False)
        return node

    def _add_branch(self, node: ast.stmt, body: list[ast.stmt], orelse: list[ast.stmt]) -> Branch:
        """Each pair is for the test being false, and then true."""
        sides = (orelse, body)
        jumps = (ast.Break, ast.Continue, ast.Return)
        branch = Branch(
            self.file,
            node.lineno,
            lines=[sorted(_working_lines(side)) for side in sides],
            raises=[any(map(_stops_the_script, side)) for side in sides],
            jumps=[any(isinstance(statement, jumps) for statement in side) for side in sides],
            fills=_filled([*body, *orelse]),
        )
        self.sites.branches.append(branch)
        return branch

    def _decided(self, branch: Branch, test: ast.expr, leaves: bool) -> ast.expr:
        number, first = len(self.sites.branches) - 1, len(self.sites.comparisons)
        observed = self._test(test)
        branch.comparisons = self.sites.comparisons[first:]
        for comparison in branch.comparisons:
            comparison.ends_loop = leaves
        return _hook("branch", test, number, observed)

    def _test(self, test: ast.expr) -> ast.expr:
        """A remainder on its own, as in `if not step % 100`, is a comparison too."""
        match test:
            case ast.UnaryOp(ast.Not()):
                test.operand = self._test(test.operand)
            case ast.BoolOp():
                test.values = list(map(self._test, test.values))
            case ast.BinOp(op=ast.Mod()):
                number = self._add_comparison(ast.NotEq)
                test.left = _hook("left", test.left, number, self.visit(test.left))
                test.right = _hook("divisor", test.right, number, self.visit(test.right))
            case _:
                return self.visit(test)  # type: ignore[no-any-return]
        return test

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        left, right, kind = node.left, node.comparators[0], type(node.ops[0])
        if (
            len(node.ops) > 1
            or kind not in OPERATORS
            or _is_no_number(left)
            or _is_no_number(right)
        ):
            return node
        if isinstance(left, ast.Constant) and kind in (ast.Eq, ast.NotEq) and _is_remainder(right):
            left, right = right, left
        number = self._add_comparison(kind)
        if isinstance(left, ast.BinOp) and _is_remainder(left):
            left.left = _hook("left", left.left, number, left.left)
            left.right = _hook("modulus", left.right, number, left.right)
        else:
            left = _hook("left", left, number, left)
        node.left, node.comparators = left, [_hook("right", right, number, right)]
        return node

    def _add_comparison(self, kind: type[ast.cmpop]) -> int:
        self.sites.comparisons.append(Comparison(OPERATORS[kind]))
        return len(self.sites.comparisons) - 1

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return node  # its annotation may be kept as text

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        returns, node.returns = node.returns, None
        self.generic_visit(node)
        node.returns = returns
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        node.value = node.value and self.visit(node.value)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        """`table[epoch]` holds only while `epoch < len(table)`."""
        if not (_is_dotted(node.value) and _is_index(node.slice)):
            return self.generic_visit(node)
        number = self._add_comparison(ast.Lt)
        self.sites.comparisons[number].precedes_turn = True  # so that a counter may wrap by itself
        node.value = _hook("table", node.value, number, node.value)
        node.slice = _hook("index", node.slice, number, node.slice)
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        """`at = (at + 1) % n` and `size = min(size + 1, n)` grow evenly only up to `n`."""
        self.generic_visit(node)
        name = _name_of(node.targets[0])
        match node.value:
            case ast.BinOp(grown, ast.Mod(), limit) as value if _mentions(grown, name):
                value.right = _hook("wraps", limit, name, limit)
            case ast.Call(ast.Name("min"), [first, second]) as value if _mentions(value, name):
                position, limit = (1, second) if _mentions(first, name) else (0, first)
                value.args[position] = _hook("saturates", limit, name, limit)
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.op, ast.Mod):
            node.value = _hook("wraps", node.value, _name_of(node.target), node.value)
        return node


def _hook(name: str, place: ast.AST, *args: ast.expr | int | str) -> ast.expr:
    function = ast.Attribute(ast.Name(HOOKS, ast.Load()), name, ast.Load())
    given = [item if isinstance(item, ast.expr) else ast.Constant(item) for item in args]
    return ast.copy_location(ast.Call(function, given, []), place)


def _placed(tree: N, place: ast.AST) -> N:
    for node in ast.walk(tree):
        ast.copy_location(node, place)
    return tree


def _own_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """These nodes and all within them, but for what nested functions and classes hold."""
    for node in nodes:
        if not isinstance(node, _SCOPES):
            yield node
            yield from _own_nodes(ast.iter_child_nodes(node))


def _has(nodes: Iterable[ast.AST], *kinds: type[ast.AST]) -> bool:
    return any(isinstance(node, kinds) for node in _own_nodes(nodes))


def _stored(nodes: Iterable[ast.AST]) -> set[str]:
    """The variables that these nodes assign to, in the scope around them."""
    found = list(_own_nodes(nodes))
    inner = {
        id(x) for node in found if type(node) is ast.comprehension for x in ast.walk(node.target)
    }
    names = (node for node in found if isinstance(node, ast.Name) and id(node) not in inner)
    declared = {x for node in found if type(node) in (ast.Global, ast.Nonlocal) for x in node.names}  # type: ignore[attr-defined]
    return {name.id for name in names if isinstance(name.ctx, ast.Store)} - declared


def _working_lines(statements: Iterable[ast.AST]) -> set[int]:
    """The lines that call anything but one of Python's builtins."""
    calls = (node for node in _own_nodes(statements) if isinstance(node, ast.Call))
    return {call.lineno for call in calls if _name_of(call.func) not in vars(builtins)}


def _filled(statements: Iterable[ast.AST]) -> set[str]:
    methods = (node for node in _own_nodes(statements) if isinstance(node, ast.Attribute))
    return {_name_of(node.value) for node in methods if node.attr in ("append", "extend")}


def _stops_the_script(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(ast.Call(function)):
            return _name_of(function) in _EXITS
    return isinstance(statement, ast.Raise)


def _name_of(node: ast.AST) -> str:
    """`step`, for both `step` and `self.step`."""
    return str(getattr(node, "attr", getattr(node, "id", "")))


def _resets(node: ast.If, counter: ast.expr) -> bool:
    """Whether a branch calls nothing, and sets the counter to 0."""
    assignments = (statement for statement in node.body if isinstance(statement, ast.Assign))
    pairs = (
        pair
        for each in assignments
        for pair in zip(_parts(each.targets[0]), _parts(each.value), strict=False)
    )
    texts = {(ast.unparse(target), ast.unparse(value)) for target, value in pairs}
    return (ast.unparse(counter), "0") in texts and not _has(node.body, ast.Call)


def _parts(node: ast.expr) -> list[ast.expr]:
    return node.elts if isinstance(node, ast.Tuple) else [node]


def _ends_on_a_flag(loop: ast.AST, assigned: set[str]) -> bool:
    """As with `if done: break`, for which no comparison foretells the turn."""
    tests = (
        node.test
        for node in getattr(loop, "body", ())
        if isinstance(node, ast.If) and _has(node.body, ast.Break)
    )
    flags = (flag for test in tests for flag in getattr(test, "values", [test]))
    return any(isinstance(flag, ast.Name) and flag.id in assigned for flag in flags)


def _mentions(tree: ast.AST, name: str) -> bool:
    return bool(name) and any(_name_of(node) == name for node in ast.walk(tree))


def _is_dotted(node: ast.expr) -> bool:
    return _is_dotted(node.value) if isinstance(node, ast.Attribute) else isinstance(node, ast.Name)


def _is_index(node: ast.expr) -> bool:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub):
        return _is_index(node.left) and isinstance(node.right, ast.Constant)
    return _is_dotted(node)


def _is_remainder(node: ast.expr) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod)


def _is_no_number(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and type(node.value) not in (int, float)
