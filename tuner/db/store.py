"""A home's database, opened and up to date."""

import logging
from typing import Self

from tuner.core.home import Home
from tuner.db import schema
from tuner.db.engine import Database, database_url
from tuner.db.publisher import Feed, Publisher
from tuner.db.queue import Queue
from tuner.db.results import Results

log = logging.getLogger(__name__)


class Store:
    """With `repair`, a damaged database is set aside and a new one begun."""

    def __init__(self, home: Home, *, repair: bool = False) -> None:
        self.home, self.database = home, Database(database_url(home))
        if repair and (aside := schema.set_aside_if_damaged(self.database)):
            log.error("the database was damaged, and is kept as %s", aside)
        schema.ensure_current(self.database)
        self.queue = Queue(self.database)
        self.results = Results(self.database, self.queue)
        self.feed = Feed(self.database)
        self.publisher = Publisher(self.feed, home)

    @classmethod
    def existing(cls, home: Home) -> Self | None:
        """None if nothing was ever stored. Commands that only read should create nothing."""
        file = Database(database_url(home)).file
        return cls(home) if file is None or file.exists() else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.database.close()
