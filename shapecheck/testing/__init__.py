"""What the pytest plugin's hooks and fixtures do, once a test uses them."""

PROPERTY = "shapecheck"
