"""Shorten a script's long loops, without changing what the rest of it sees.

- `rewrite` makes the user's loops and conditions report to `hooks`;
- `loop` runs one loop, and decides when to skip and where to land;
- `comparisons` predicts the turns that will take a new branch;
- `cursors` moves an iterator ahead, and `variables` moves counters and lists with it.
"""
