"""Add the sizes that applications report, overrides, the time of stock, and neighbours' indexes."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("sizes", sa.Text))
    op.add_column("winners", sa.Column("stock_us", sa.Double))
    op.add_column("winners", sa.Column("overrides", sa.Text))
    for group in ("layer", "batch", "kind"):
        op.create_index(f"winners_by_{group}", "winners", [group, "size"])
