"""What the error rules share. None of it is imported unless a run fails."""
