"""The main database: the job queue, trials, winners and bans. Applications never open it."""

from tuner.db.store import Store

__all__ = ["Store"]
