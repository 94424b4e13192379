"""What changed since a saved report or a snapshot. Nothing here imports torch."""
