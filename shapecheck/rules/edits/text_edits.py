"""Edits that touch as little text as they can, and that never drop a comment."""

from __future__ import annotations

import ast
from itertools import pairwise

from shapecheck.report.fixes import Edit, Fix, changed_lines
from shapecheck.rules import source
from shapecheck.rules.edits.syntax import Position, Syntax

Change = list[Edit] | None  # None: it cannot be written

_ATOMS = (ast.Name, ast.Attribute, ast.Call, ast.Subscript)


def fix(title: str, *changes: Change, safe: bool) -> Fix | None:
    """A fix of all these changes, if each can be written and none overlaps another."""
    edits = sorted(set(together(*changes) or ()))
    for first, second in pairwise(edits):
        if (first.file, first.end_line, first.end_column) > (
            second.file,
            second.line,
            second.column,
        ):
            return None
    lines = [
        line
        for file in sorted({edit.file for edit in edits})
        for line in changed_lines(file, source.text_of(file), [e for e in edits if e.file == file])
    ]
    return Fix(title, safe, tuple(edits), tuple(lines)) if lines else None


def together(*changes: Change) -> Change:
    return None if None in changes else [edit for change in changes for edit in change or ()]


def spliced(near: Syntax, start: Position, end: Position, text: str) -> Change:
    if near.between(start, end).count("#") > text.count("#"):
        return None
    return [Edit(near.file.name, *start, *end, text)]


def replaced(code: Syntax | None, text: str) -> Change:
    return spliced(code, code.start, code.end, text) if code else None


def wrapped(code: Syntax | None, opening: str, closing: str) -> Change:
    if code is None:
        return None
    insertions = (code.start, opening), (code.end, closing)
    return [Edit(code.file.name, *at, *at, text) for at, text in insertions if text]


def appended(code: Syntax | None, suffix: str) -> Change:
    """Put a method call or an index after an expression, with brackets if it needs them."""
    if code is None or not isinstance(code.node, ast.expr):
        return None
    if isinstance(code.node, _ATOMS):
        return wrapped(code, "", suffix)
    (first, start), (last, end) = code.start, code.end
    around = code.line(first)[:start][-1:] + code.line(last)[end:][:1]
    if around == "()" and not isinstance(code.parent.node, ast.Call):
        return spliced(code, (last, end + 1), (last, end + 1), suffix)
    return wrapped(code, "(", f"){suffix}")


def as_operand(code: Syntax) -> str:
    """An expression's text, safe to put beside any operator."""
    return code.text if isinstance(code.node, (*_ATOMS, ast.Constant)) else f"({code.text})"


def renamed(call: Syntax | None, name: str) -> Change:
    """Call another member of the same module or object: `nn.Softmax` becomes `nn.LogSoftmax`."""
    if call is None or not isinstance(getattr(call.node, "func", None), ast.Attribute):
        return None
    line, end = call.child(call.node.func).end
    return spliced(call, (line, end - len(call.callee)), (line, end), name)


def given_only(call: Syntax, kept: int, arguments: str) -> Change:
    """Replace a call's arguments, but for the first `kept`."""
    if len(call.node.args) < kept:
        return None
    if kept:
        return spliced(call, call.child(call.node.args[kept - 1]).end, call.end, f", {arguments})")
    return spliced(call, call.child(call.node.func).end, call.end, f"({arguments})")


def with_keyword(call: Syntax, name: str, text: str) -> Change:
    """Add a keyword argument, on a line of its own if the others have theirs."""
    given = [call.child(node) for node in (*call.node.args, *call.node.keywords)]
    line, column = call.end
    if not given:
        return spliced(call, (line, column - 1), (line, column - 1), f"{name}={text}")
    last = max(given, key=lambda each: each.end)
    rest = call.between(last.end, call.end)
    if last.end == call.end or ")" in rest.partition("#")[0][:-1] or _is_spread(call):
        return None
    if last.indent and len(given) > 1 and rest.startswith(",") and last.end[0] < line:
        return _line_below(last, f"{name}={text},")
    return wrapped(last, "", f", {name}={text}")


def _is_spread(call: Syntax) -> bool:
    """With `*args` or `**kwargs`, the call may have the argument already."""
    is_starred = any(isinstance(node, ast.Starred) for node in call.node.args)
    return is_starred or any(keyword.arg is None for keyword in call.node.keywords)


def line_before(code: Syntax | None, text: str) -> Change:
    """Add a line above a statement or an item that starts its own."""
    if code is None or code.indent is None or code.text.startswith("elif"):
        return None
    return spliced(code, (code.start[0], 0), (code.start[0], 0), f"{code.indent}{text}\n")


def line_after(code: Syntax | None, text: str) -> Change:
    """Add a line below a statement that has its lines to itself."""
    return _line_below(code, text) if code and _is_alone(code) else None


def _line_below(code: Syntax, text: str) -> Change:
    end = code.end[0], len(code.line(code.end[0]))
    return spliced(code, end, end, f"\n{code.indent}{text}")


def _rest_of_line(code: Syntax) -> str:
    return code.line(code.end[0])[code.end[1] :].removeprefix(",").lstrip()


def _is_alone(code: Syntax) -> bool:
    return code.indent is not None and _rest_of_line(code)[:1] in ("", "#")


def removed(code: Syntax | None) -> Change:
    """Take out a statement, or an item of a call or a list. It must not be the only one."""
    if code is None:
        return None
    fields = (field for _, field in ast.iter_fields(code.parent.node) if isinstance(field, list))
    siblings = next((field for field in fields if code.node in field), [])
    if len(siblings) < 2:
        return None
    if _is_alone(code):
        last, comment = code.end[0], _rest_of_line(code)
        if comment or not code.between((last, 0), (last + 1, 0)).endswith("\n"):
            return spliced(code, code.start, (last, len(code.line(last)) - len(comment)), "")
        return spliced(code, (code.start[0], 0), (last + 1, 0), "")
    if index := siblings.index(code.node):
        return spliced(code, code.child(siblings[index - 1]).end, code.end, "")
    return spliced(code, code.start, code.child(siblings[1]).start, "")


def moved(code: Syntax | None, anchor: Syntax | None, *, below: bool) -> Change:
    """Move a statement, with its comment, to just above or below another of the same block."""
    if not (code and anchor and code.parent == anchor.parent and code.indent == anchor.indent):
        return None
    if not (_is_alone(code) and code.start[0] == code.end[0]):
        return None
    number, name = code.start[0], code.file.name
    line = code.line(number)
    # The last line of a file may have no ending, so the break before it is the one that goes.
    cut = Edit(name, number - 1, len(code.line(number - 1)), number, len(line), "")
    return together([cut], (line_after if below else line_before)(anchor, line.lstrip()))


def importing(near: Syntax, module: str) -> Change:
    """Import a module above a file's first import, unless the file has another use for its name."""
    tree = near.file.tree
    if any(isinstance(node, ast.Name) and node.id == module for node in ast.walk(tree)):
        return None
    imports = (near.child(n) for n in tree.body if isinstance(n, ast.Import | ast.ImportFrom))
    written = (code for code in imports if code.text.startswith(("import ", "from ")))
    first = next((code for code in written if "__future__" not in code.text), None)
    return line_before(first, f"import {module}")
