"""tuner's own format. It has one winner a line, in a fixed order, so that it diffs well."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, lru_cache
from itertools import chain, combinations, islice, starmap
from typing import Any

from tuner.core import registry
from tuner.core.errors import BadInput, quoted
from tuner.core.fields import MAX_SIZE, Shape
from tuner.core.key import Key, source_digest
from tuner.core.snapshot import Place, bucketed_fields
from tuner.core.space import TRITON, Config, Overrides, read_overrides
from tuner.core.target import Target
from tuner.core.trial import Winner
from tuner.core.tunable import Tunable
from tuner.db import Store, tables
from tuner.exchange.files import Content, NotApplicable
from tuner.exchange.keys import installed

FORMAT, VERSION = "tuner-winners", 1
MAX_JSON_VALUES = 10_000_000  # a winner has about 50
MAX_SORTED = 10_000

_MAX_WINNERS = 200_000
_MAX_TEXT_LENGTH, _MAX_FIELDS, _MAX_INTEGER = 1024, 128, MAX_SIZE**2
_MAX_GUESSES = 4096
_LINES_PER_PIECE = 500

_parse_target = lru_cache(maxsize=64)(Target.parse)


def dump(winners: Iterable[Winner], store: Store | None) -> str:
    return "".join(pieces(winners, store))


def pieces(winners: Iterable[Winner], store: Store | None) -> Iterator[str]:
    """The file's text. Over `MAX_SORTED` winners keep their order, and are taken one by one."""
    yield f'{{"format": "{FORMAT}", "version": {VERSION}, "winners": [\n'
    bucketed: dict[tuple[str, ...], list[str]] = {}  # by a kernel's version and its sizes' names

    def line(winner: Winner, shape: Shape) -> str:
        key, sizes = winner.key, [name for name, value in shape.items() if type(value) is int]
        if (kind := (key.kernel, key.source, *sizes)) not in bucketed:
            bucketed[kind] = _bucketed_fields(key, sizes, store) if store else []
        return json.dumps(_entry(winner, shape, bucketed[kind]))

    pairs, separator = ((winner, winner.key.bucket) for winner in winners), ""
    first = list(islice(pairs, MAX_SORTED + 1))
    lines = starmap(line, chain(first, pairs) if first[MAX_SORTED:] else sorted(first, key=_order))
    while some := list(islice(lines, _LINES_PER_PIECE)):
        yield separator + ",\n".join(some)
        separator = ",\n"
    yield "\n]}\n"


def _entry(winner: Winner, shape: Shape, bucketed: list[str]) -> dict[str, Any]:
    entry = {
        **winner.key._asdict(),
        "shape": shape,
        "bucketed": bucketed,
        "config": dict(sorted(winner.config.items())),
        "time_us": winner.time_us,
        "default_us": winner.default_us,
        "error": winner.error,
        "reason": winner.reason,
    }
    if winner.stock_us:
        entry["stock_us"] = winner.stock_us
    if winner.overrides:
        entry["overrides"] = [(a, b, dict(sorted(c.items()))) for a, b, c in winner.overrides]
    return entry


def _bucketed_fields(key: Key, sizes: list[str], store: Store) -> list[str]:
    """Recovered from the stored hash of those fields, since the kernel need not be installed."""
    with store.database.read() as connection:
        batches = [row.batch for row in tables.rows_of(connection, tables.winners, [key])]
    subsets = (each for count in range(len(sizes) + 1) for each in combinations(sizes, count))
    guesses = islice(subsets, _MAX_GUESSES if batches else 0)
    return list(next((each for each in guesses if Place.of(key, each).batch in batches), ()))


def _order(pair: tuple[Winner, Shape]) -> tuple[Any, ...]:
    """Layer by layer, small batches first. Kernels list their batch sizes first."""
    key, fields = pair[0].key, list[Any]()
    for value in reversed([*pair[1].values()]):
        fields += (value, "") if isinstance(value, int) else (0, str(value))
    return key.target, key.kernel, fields, key


def recognises(document: Any) -> bool:
    return isinstance(document, dict) and document.get("format") == FORMAT


def read(document: Mapping[str, Any], content: Content) -> None:
    version, entries = document.get("version"), document.get("winners")
    if type(version) is not int or version != VERSION:
        raise BadInput(f"its version is {quoted(version)}, and this release reads {VERSION}")
    if not isinstance(entries, list):
        raise BadInput("it has no list of winners")
    if len(entries) > _MAX_WINNERS:
        raise BadInput(f"it is too large: the limit is {_MAX_WINNERS} winners")
    find = cache(installed)  # a miss scans the installed packages
    for index, entry in enumerate(entries):
        entries[index] = None  # frees it for the winners to come
        with content.entry(f"winner {index + 1}"):
            content.winners.append(_winner(entry, find))
    if content.faults and not content.winners:
        raise BadInput(content.faults[0])


def _winner(entry: Any, find: Callable[[str], Tunable | None]) -> tuple[Winner, list[str]]:
    if not isinstance(entry, dict):
        raise BadInput(f"it must be an object, not {quoted(entry)}")
    target = _parse_target(_text(entry, "target"))
    kernel, source, build = (_text(entry, name).strip() for name in ("kernel", "source", "build"))
    if not (kernel and source and build):
        raise BadInput("its kernel, source and build must not be empty")
    shape, config = _scalars(entry, "shape"), Config(_scalars(entry, "config"))
    time_us, error = _number(entry, "time_us"), _number(entry, "error", minimum=0)
    default_us, stock_us = (
        None if entry.get(name) is None else _number(entry, name)
        for name in ("default_us", "stock_us")
    )
    overrides = _overrides(entry)
    reason = _one_line(str(entry.get("reason") or ""))
    bucketed = entry.get("bucketed", [])
    if not isinstance(bucketed, list) or not all(isinstance(name, str) for name in bucketed):
        raise BadInput(f"bucketed must be a list of field names, not {quoted(bucketed)}")
    # An autotuned kernel is known only once it has been launched, and checks its configs then.
    tunable = None if registry.is_recorded(kernel) else find(kernel)
    if tunable:  # lookups find outdated winners by today's bucketed fields too
        bucketed = bucketed_fields(tunable)
    if tunable and source == source_digest(tunable):
        key = _checked_key(tunable, shape, config, target)
        for each in overrides:
            _checked_key(tunable, shape, each.config, target)
    else:  # its fields and rules are not known here
        spelled = json.dumps(
            _canonical(tunable, shape) if tunable else shape, separators=(",", ":")
        )
        key = Key(str(target), tunable.name if tunable else kernel, spelled, source, build)
    key = key._replace(build=build)
    return Winner(key, config, time_us, default_us, error, reason, stock_us, overrides), bucketed


def _overrides(entry: Mapping[str, Any]) -> Overrides:
    try:
        overrides = read_overrides(rows := entry.get("overrides"))
    except (TypeError, ValueError):
        raise BadInput(
            f"overrides must be a list of [first, last, config], not {quoted(rows)}"
        ) from None
    if len(overrides) > _MAX_FIELDS:
        raise BadInput(f"it has too many overrides: the limit is {_MAX_FIELDS}")
    for first, last, config in overrides:
        _scalars({"overrides": {"first size": first, "last size": last, **config}}, "overrides")
    return overrides


def _canonical(tunable: Tunable, shape: Shape) -> Shape:
    """Today's order and spelling, for the fields and values that the kernel still has."""
    known = {}
    for field in tunable.fields:
        if field.name in shape:
            try:
                known[field.name] = field.parse(shape[field.name])
            except BadInput:
                known[field.name] = shape[field.name]
    return known | {name: value for name, value in shape.items() if name not in known}


def _checked_key(tunable: Tunable, shape: dict[str, Any], config: Config, target: Target) -> Key:
    bucket = tunable.shape(shape)
    key = Key.of(tunable, bucket, target)
    if tunable.bucket(bucket) != bucket:
        raise BadInput(f"its shape is not a bucket; the bucket is {key}")
    try:
        problem = tunable.problem(config, bucket, target)
    except Exception:  # a user's kernel may take its config's fields for granted
        problem = "it lacks a field, or has a wrong one"
    if problem and config.backend != TRITON:
        raise NotApplicable(problem)
    if problem:
        raise BadInput(f"its config cannot run {key}: {problem}")
    return key


def _text(entry: Mapping[str, Any], name: str) -> str:
    value = entry.get(name)
    if not isinstance(value, str) or not _is_scalar(value):
        raise BadInput(f"{name} must be a line of text, not {quoted(value)}")
    return value


def _one_line(text: str) -> str:
    """Free text is printed to terminals, but is no reason to lose a winner."""
    text = text[:_MAX_TEXT_LENGTH]
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)


def _number(entry: Mapping[str, Any], name: str, minimum: float = 1e-6) -> float:
    value: Any = entry.get(name)
    if type(value) not in (int, float) or not minimum <= value < 1e15:
        raise BadInput(f"{name} must be a positive number, not {quoted(value)}")
    return float(value)


def _scalars(entry: Mapping[str, Any], name: str) -> dict[str, Any]:
    value = entry.get(name)
    if not isinstance(value, dict) or len(value) > _MAX_FIELDS:
        raise BadInput(
            f"{name} must be an object of up to {_MAX_FIELDS} fields, not {quoted(value)}"
        )
    for field, item in value.items():
        if not (_is_scalar(field) and _is_scalar(item)):
            raise BadInput(f"{name} cannot hold {quoted(field)}: {quoted(item)}")
    return value


def _is_scalar(value: Any) -> bool:
    if isinstance(value, str):
        return len(value) <= _MAX_TEXT_LENGTH and value.isprintable()
    if isinstance(value, int):
        return abs(value) <= _MAX_INTEGER
    return value is None or (isinstance(value, float) and math.isfinite(value))
