"""Data-flow analyses that several warnings and notes share."""
