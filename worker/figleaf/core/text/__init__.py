"""Text rules. Only `rules.py` is imported under a policy that has none."""
