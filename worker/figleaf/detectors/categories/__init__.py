"""Category heads: small classifiers on the embedding of a view."""
