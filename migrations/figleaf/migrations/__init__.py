"""Alembic migrations, run by `figleaf db upgrade`."""
