"""Thin commands. Each defers its imports until it runs, so that every command starts quickly."""
