"""Keep a run from changing the user's objects, random state and torch's settings.

The run itself uses a meta copy of the model. `saved_state` puts back whatever else its code can
reach, and `leaks` then finds any tensor of the run that is still held somewhere.
"""
