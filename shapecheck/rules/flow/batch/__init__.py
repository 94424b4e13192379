"""Suppose that one input axis is the batch, and follow it through the graph.

`rows` says where the samples lie in a tensor. `moves`, `indexing` and `layers` say what each call
does to them, and `track` runs one supposition to the end. `judge` weighs what it found, and
`verdict` chooses between the suppositions. Sizes only tell which inputs share the batch: from
there on, an axis is known by its origin.
"""
