"""Named dimensions: shapes and MACs as formulas, and the sizes that a model accepts.

The tracer knows only numbers, so the model is run at many sizes:

- `search` finds an *anchor*, sizes at which it runs;
- `region` maps out the others around it;
- `formulas` gives each axis and each count an expression that agrees with all those runs;
- `inference` checks these against runs at fresh sizes.

This package imports sympy, so it is itself imported only when a name appears.
"""
