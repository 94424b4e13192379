"""Run an unmodified training script with no weights, no GPU and no effect on the user's files.

- `attempts` runs it in a child process, and again if a failure may be our own doing;
- `execution` is one such run: `session`, `training`, `schedulers` and `loaders` record its events,
  and `loops` shortens it;
- `apply_rules` and `summary` make the report from the recording.
"""

from shapecheck.dry_run.attempts import dry_run

__all__ = ["dry_run"]
