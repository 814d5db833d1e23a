"""Alembic's entry point. It runs in the transaction of `schema.upgrade_schema`."""

from alembic import context

from figleaf.database.tables import metadata

context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=metadata,  # for its naming convention
    # Not the default name, since the database may be shared with a platform that uses Alembic too.
    version_table="figleaf_version",
)
context.run_migrations()
