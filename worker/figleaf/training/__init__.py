"""Trains models and measures their accuracy."""
