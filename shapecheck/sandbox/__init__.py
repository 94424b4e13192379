"""Keeps checked code from changing files or using the network."""
