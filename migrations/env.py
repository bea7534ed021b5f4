"""Alembic's entry point. tuner passes its own connection, inside a transaction and a lock."""

from alembic import context

from tuner.db.tables import metadata

context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=metadata,
    render_as_batch=True,
    transactional_ddl=True,
)
context.run_migrations()
