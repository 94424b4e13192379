"""Read the shapes in a checkpoint, and try them on a model. No weight is read, and no code run."""
