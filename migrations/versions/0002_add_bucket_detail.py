"""Add the sizes that applications report, a winner's overrides, and the time of stock."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("sizes", sa.Text))
    op.add_column("winners", sa.Column("stock_us", sa.Double))
    op.add_column("winners", sa.Column("overrides", sa.Text))
