"""Write a finding's fix as edits to the user's source.

`syntax` finds the expression behind an instruction, and `text` edits it. `calls`, `layers` and
`sizes` start from the trace. Each of them gives a `Change`, which is None where the source is not
the user's or is not written in a form that can be edited so. `fix` puts changes together.
"""

from shapecheck.rules.edits.calls import (
    after,
    before,
    calling,
    expression_of,
    operand_of,
    runs_once,
    with_argument,
    without,
    written_argument,
)
from shapecheck.rules.edits.layers import built_with, constructor_of, layer_before
from shapecheck.rules.edits.sizes import flattened_size, flattening, resizing, size_of
from shapecheck.rules.edits.syntax import Syntax, expression_at, spelling, statement_at
from shapecheck.rules.edits.text import (
    Change,
    appended,
    fix,
    line_after,
    line_before,
    removed,
    replaced,
    together,
    wrapped,
)

__all__ = [
    "Change",
    "Syntax",
    "after",
    "appended",
    "before",
    "built_with",
    "calling",
    "constructor_of",
    "expression_at",
    "expression_of",
    "fix",
    "flattened_size",
    "flattening",
    "layer_before",
    "line_after",
    "line_before",
    "operand_of",
    "removed",
    "replaced",
    "resizing",
    "runs_once",
    "size_of",
    "spelling",
    "statement_at",
    "together",
    "with_argument",
    "without",
    "wrapped",
    "written_argument",
]
