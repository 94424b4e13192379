"""Parameters, FLOPs and memory, worked out from a trace."""
