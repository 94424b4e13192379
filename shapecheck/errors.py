"""The one way in which shapecheck declines to give a verdict."""


class CannotCheckError(Exception):
    """Bad usage, a model that will not load, or one that shapecheck cannot follow (exit 2).

    The message is for the user: it names the cause and, where there is one, their line.
    """
