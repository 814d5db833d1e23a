"""Turns a file into a stream of views. This package knows no model."""
