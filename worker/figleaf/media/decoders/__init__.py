"""One decoder for each family of formats."""
