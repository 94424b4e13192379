"""Cut a compound statement down to the steps that were chosen from it."""

from __future__ import annotations

import ast
import copy
from collections.abc import Collection, Mapping
from typing import TypeVar

from shapecheck.load import syntax
from shapecheck.load.outline import Step

Node = TypeVar("Node", bound=ast.AST)


def pruned(top: Step, chosen: Collection[Step]) -> ast.stmt:
    kept: dict[ast.AST, Step] = {step.node: step for step in chosen}
    (node,) = _prune_block([top.node], kept)
    return node if node is top.node else ast.fix_missing_locations(node)


def _prune_block(block: list[ast.stmt], kept: Mapping[ast.AST, Step]) -> list[ast.stmt]:
    return [_refusal(kept[node]) or _prune(node, kept) for node in block if node in kept]


def _prune(node: Node, kept: Mapping[ast.AST, Step]) -> Node:
    if not syntax.blocks(node):
        return node
    trimmed = copy.copy(node)
    for name, value in ast.iter_fields(node):
        if name in ("handlers", "cases"):
            setattr(trimmed, name, [_prune(clause, kept) for clause in value])
        elif name in ("body", "orelse", "finalbody") and value:
            gives_up = isinstance(node, ast.ExceptHandler) and _ends_the_script(value[-1])
            ending = ast.Raise() if gives_up else ast.Pass()
            setattr(trimmed, name, [*_prune_block(value, kept), ending])
    if isinstance(trimmed, syntax.Loop) and kept[node].is_work:
        trimmed.body.append(ast.Break())  # one turn of a training loop makes all that it makes
    return trimmed


def _refusal(step: Step) -> ast.stmt | None:
    if step.refusal is None:
        return None
    error = ast.Call(ast.Name("RuntimeError", ast.Load()), [ast.Constant(step.refusal)], [])
    return ast.copy_location(ast.Raise(error), step.node)


def _ends_the_script(node: ast.stmt) -> bool:
    exits = any(syntax.called_name(call) in ("exit", "quit") for call in syntax.calls(node))
    return exits or isinstance(node, ast.Raise)
