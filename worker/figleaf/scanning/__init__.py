"""Moderates local files, with no service running."""
