"""Fitting category heads from example images and from moderators' decisions."""
