"""How long a card takes over a step. docs/time.md describes the model."""
