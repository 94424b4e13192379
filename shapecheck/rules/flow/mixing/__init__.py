"""Decide which input axis is the batch, and find where its samples affect one another.

`rows` reads from the axes' origins where the samples lie, supposing that one axis is the batch.
`crossings` lists the calls that run across them, `judge` tells mistakes from what is meant, and
`batch_axis` chooses between the suppositions. Sizes only tell which inputs share the batch.
"""
