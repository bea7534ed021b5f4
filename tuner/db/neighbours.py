"""The database's winners, for the ranking that applications apply to a snapshot's."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, bindparam, select, union_all

from tuner.client.neighbours import EPSILON, ROWS_EACH_WAY, Row, WinnerIndex
from tuner.core.snapshot import ADDED_COLUMNS, Place
from tuner.db.tables import winners

_SIZE = winners.c.size
_NEAR = union_all(
    *(
        select(winners.c.target, winners.c.shape, winners.c.layer, _SIZE)
        .where(winners.c[group] == bindparam(group), side)
        .order_by(order)
        .limit(ROWS_EACH_WAY)
        .subquery()
        .select()
        for group in Place._fields[:3]
        for side, order in (
            (bindparam("size") <= _SIZE, _SIZE.asc()),
            (bindparam("size") > _SIZE, _SIZE.desc()),
        )
    )
)


class StoredWinners(WinnerIndex):
    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection = connection

    def rows_near(self, place: Place) -> Sequence[Any]:
        return list(map(tuple, self._connection.execute(_NEAR, place._asdict())))

    def winners_at(self, row: Row) -> Sequence[Any]:
        target, shape, layer, size = row
        query = select(*(winners.c[name] for name in ("config", *ADDED_COLUMNS)))
        query = query.filter_by(target=target, shape=shape, layer=layer)
        return self._connection.execute(
            query.where(_SIZE.between(size - EPSILON, size + EPSILON))
        ).all()
