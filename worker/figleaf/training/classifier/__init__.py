"""Fits classifiers: the members, their combiner, the part detector and the bundled model."""
