"""An image-text embedding model, whose one vector for a view serves every category."""
