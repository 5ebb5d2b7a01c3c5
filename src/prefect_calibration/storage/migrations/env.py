"""Alembic's entry point. The store hands it an open connection."""

from alembic import context

from prefect_calibration.storage.tables import VERSION_TABLE

context.configure(context.config.attributes["connection"], version_table=VERSION_TABLE)
with context.begin_transaction():
    context.run_migrations()
