"""Files, terminals and spelling: plumbing that knows nothing of models."""
