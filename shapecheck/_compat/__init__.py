"""Torch's private names, and every patch that shapecheck makes."""
