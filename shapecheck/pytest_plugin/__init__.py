"""The pytest plugin. pytest loads `hooks`, and the rest is imported once a test uses it."""

# A test's rows for the summary travel in its `user_properties`, which pytest-xdist carries too.
PROPERTY = "shapecheck"
