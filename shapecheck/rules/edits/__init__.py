"""Write a finding's fix as edits to the user's source.

`syntax` finds the expression behind an instruction, and `text_edits` edits it. `calls`,
`constructors` and `sizes` start from the trace. Each of them gives a `Change`, which is None where
the source is not the user's or is not written in a form that can be edited so. `fix` puts changes
together.
"""

from shapecheck.rules.edits.calls import (
    after,
    before,
    calling,
    expression_of,
    on_the_way,
    operand_of,
    runs_once,
    with_argument,
    without,
    written_argument,
)
from shapecheck.rules.edits.constructors import (
    built_with,
    constructor_argument,
    constructor_of,
    layer_before,
)
from shapecheck.rules.edits.sizes import Size, flattened_size, flattening, resizing, size_of
from shapecheck.rules.edits.syntax import Syntax, expression_at, spelling, statement_at
from shapecheck.rules.edits.text_edits import (
    Change,
    appended,
    as_operand,
    fix,
    given_only,
    importing,
    line_after,
    line_before,
    moved,
    removed,
    renamed,
    replaced,
    spliced,
    together,
    wrapped,
)

__all__ = [
    "Change",
    "Size",
    "Syntax",
    "after",
    "appended",
    "as_operand",
    "before",
    "built_with",
    "calling",
    "constructor_argument",
    "constructor_of",
    "expression_at",
    "expression_of",
    "fix",
    "flattened_size",
    "flattening",
    "given_only",
    "importing",
    "layer_before",
    "line_after",
    "line_before",
    "moved",
    "on_the_way",
    "operand_of",
    "removed",
    "renamed",
    "replaced",
    "resizing",
    "runs_once",
    "size_of",
    "spelling",
    "spliced",
    "statement_at",
    "together",
    "with_argument",
    "without",
    "wrapped",
    "written_argument",
]
