"""Configs, and the spaces that the search draws them from."""

import json
from collections import UserList
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

TRITON = "triton"

_canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


class Config(dict[str, Any]):
    """A read-only, hashable dict of JSON scalars.

    The key `backend` names the implementation. Without it, that is Triton.
    """

    @cached_property
    def text(self) -> str:
        """Canonical JSON: equal configs have equal text."""
        return _canonical(self)

    @property
    def backend(self) -> str:
        return str(self.get("backend", TRITON))

    def but(self, **changes: Any) -> "Config":
        return Config({**self, **changes})

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(self.text)

    def __reduce__(self) -> tuple[type["Config"], tuple[dict[str, Any]]]:
        return Config, (dict(self),)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("a Config is read-only: use config.but(name=value) or dict(config)")

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse


INCUMBENT = Config(backend="incumbent")
"""Stands for `Tunable.incumbent` where an application says what it runs on."""


class Override(NamedTuple):
    """Sizes in a bucket, from `first` to `last`, that `config` serves better than the winner's."""

    first: int
    last: int
    config: Config


Overrides = tuple[Override, ...]


def read_overrides(rows: Any) -> Overrides:
    """From their JSON form, or None. Raises ValueError or TypeError if it is anything else."""
    found = tuple(Override(first, last, Config({**config})) for first, last, config in rows or ())
    if not all(type(each.first) is type(each.last) is int for each in found):
        raise ValueError("an override's sizes must be whole numbers")
    return found


def config_at(size: int | None, winner: Config, overrides: Overrides) -> Config:
    if size is not None:
        for first, last, config in overrides:
            if first <= size <= last:
                return config
    return winner


@dataclass(frozen=True, init=False)
class Space:
    """Every combination of `axes` that `keep` accepts, plus `starts`.

    An axis lists its values so that neighbours behave alike. `keep` prunes what is unlikely to be
    fast; what would be wrong belongs in `Tunable.problem`. `starts` are tried first, in order, and
    need not lie on the axes: other backends are listed there. What `keep` rejects is not borrowed
    from other shapes either, so a miss builds the space. `starts` may be a generator, which runs
    only when they are needed.
    """

    axes: Mapping[str, Sequence[Any]]
    keep: Callable[[Config], bool]
    starts: Sequence[Config]

    def __init__(
        self,
        axes: Mapping[str, Sequence[Any]],
        keep: Callable[[Config], bool] = lambda _: True,
        starts: Iterable[Config] = (),
    ) -> None:
        listed = starts if isinstance(starts, Sequence) else _LazyList(starts)
        vars(self).update(axes=axes, keep=keep, starts=listed)

    def admits(self, config: Config) -> bool:
        """Whether another shape's winner may be served here. It need not lie on the axes."""
        try:
            is_kept = bool(self.keep(config))
        except Exception:  # `keep` knows only the fields of its axes
            is_kept = config.backend not in self.axes.get("backend", (TRITON,))
        return is_kept or config in self.starts


class _LazyList(UserList[Config]):
    def __init__(self, configs: Iterable[Config]) -> None:
        self._configs = configs

    @cached_property
    def data(self) -> list[Config]:  # type: ignore[override]
        return list(self._configs)
