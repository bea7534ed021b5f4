"""Create the queue, winners, trials, hints and bans."""

import uuid
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def _required(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names]


def _key() -> list[sa.Column[Any]]:
    parts = _required(sa.Text, "target", "kernel", "shape", "source", "build")
    return [sa.Column("id", sa.Text, primary_key=True), *parts]


def upgrade() -> None:
    origin = op.create_table(
        "origin",
        sa.Column("database", sa.Text, primary_key=True),
        *_required(sa.BigInteger, "revision"),
    )
    op.bulk_insert(origin, [{"database": uuid.uuid4().hex, "revision": 0}])

    op.create_table(
        "jobs",
        *_key(),
        *_required(sa.Text, "state"),
        *_required(sa.Integer, "priority", "round", "attempts"),
        *_required(sa.BigInteger, "uses"),
        *_required(sa.Double, "not_before", "queued_at", "changed_at"),
        sa.Column("lease", sa.Text),
        sa.Column("lease_until", sa.Double),
        sa.Column("reason", sa.Text),
    )
    op.create_index("jobs_by_state", "jobs", ["state", "changed_at"])
    order = ["target", "build", sa.text("priority DESC"), sa.text("uses DESC"), "queued_at"]
    queued = sa.text("state = 'queued'")
    op.create_index("jobs_in_order", "jobs", order, postgresql_where=queued, sqlite_where=queued)

    op.create_table(
        "winners",
        *_key(),
        *_required(sa.Text, "config", "reason"),
        *_required(sa.Double, "time_us", "error", "tuned_at", "size"),
        *_required(sa.BigInteger, "revision", "layer", "batch", "kind"),
        sa.Column("default_us", sa.Double),
    )
    op.create_index("winners_by_revision", "winners", ["revision"])

    op.create_table(
        "trials",
        sa.Column("number", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        *_required(sa.Text, "id", "phase", "config", "outcome", "detail", "card"),
        *_required(sa.Integer, "round"),
        *_required(sa.Double, "at"),
        sa.Column("time_us", sa.Double),
        sa.Column("error", sa.Double),
    )
    op.create_index("trials_by_key", "trials", ["id", "round"])

    op.create_table(
        "hints",
        sa.Column("family", sa.Text, primary_key=True),
        sa.Column("config", sa.Text, primary_key=True),
        *_required(sa.Text, "origin"),
    )

    op.create_table(
        "bans",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("config", sa.Text, primary_key=True),
        *_required(sa.Text, "reason"),
        *_required(sa.BigInteger, "revision"),
    )
    op.create_index("bans_by_revision", "bans", ["revision"])
