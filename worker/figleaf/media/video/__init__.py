"""Turns the frames of a video into views: selection, rendering and the filmstrip."""
