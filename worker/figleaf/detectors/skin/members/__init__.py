"""The weak classifiers, one per module. A module's name is its member's name."""
