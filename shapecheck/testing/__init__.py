"""What the pytest plugin's hooks and fixtures do, once a test uses them."""

# A test's rows for the summary travel in its `user_properties`, which pytest-xdist carries too.
PROPERTY = "shapecheck"
