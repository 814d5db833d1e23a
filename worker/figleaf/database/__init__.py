"""The tables, and queries by subject. Business rules belong in `figleaf.services`."""
