"""tuner's own format. It has one winner a line, in a fixed order, so that it diffs well."""

import json
import math
from collections.abc import Mapping, Sequence
from itertools import chain, combinations, islice
from typing import Any

from tuner.core import registry
from tuner.core.errors import BadInput, quoted
from tuner.core.fields import LARGEST_SIZE
from tuner.core.key import Key, source_digest
from tuner.core.snapshot import Place, bucketed_fields
from tuner.core.space import TRITON, Config
from tuner.core.target import Target
from tuner.core.trial import Winner
from tuner.core.tunable import Tunable
from tuner.db import Store, tables
from tuner.exchange.files import Content, NotApplicable
from tuner.exchange.keys import installed

FORMAT, VERSION = "tuner-winners", 1

_LONGEST_TEXT, _MOST_FIELDS = 1024, 128
_MOST_GUESSES = 4096


def dump(winners: Sequence[Winner], store: Store | None) -> str:
    bucketed = _bucketed(store, [winner.key for winner in winners]) if store else {}
    entries = (_entry(each, bucketed.get(each.key, ())) for each in sorted(winners, key=_order))
    lines = ",\n".join(map(json.dumps, entries))
    return f'{{"format": "{FORMAT}", "version": {VERSION}, "winners": [\n{lines}\n]}}\n'


def _entry(winner: Winner, bucketed: Sequence[str]) -> dict[str, Any]:
    return {
        **winner.key._asdict(),
        "shape": winner.key.bucket,
        "bucketed": bucketed,
        "config": dict(sorted(winner.config.items())),
        "time_us": winner.time_us,
        "default_us": winner.default_us,
        "error": winner.error,
        "reason": winner.reason,
    }


def _bucketed(store: Store, keys: Sequence[Key]) -> dict[Key, Sequence[str]]:
    """Read back from each winner's stored place, since its kernel need not be installed."""
    found: dict[Key, Sequence[str]] = {}
    known: list[Sequence[str]] = []
    with store.database.read() as connection:
        for row in tables.rows_of(connection, tables.winners, keys):
            key = tables.key_of(row)
            sizes = [name for name, value in key.bucket.items() if type(value) is int]
            subsets = (
                each for count in range(len(sizes) + 1) for each in combinations(sizes, count)
            )
            guesses = chain(known, islice(subsets, _MOST_GUESSES))
            names = next((each for each in guesses if Place.of(key, each).batch == row.batch), ())
            found[key] = [name for name in sizes if name in names]
            if names not in known:
                known.insert(0, names)
    return found


def _order(winner: Winner) -> tuple[Any, ...]:
    """Layer by layer, small batches first. Kernels list their batch sizes first."""
    key, values = winner.key, reversed(list(winner.key.bucket.values()))
    fields = [(value, "") if isinstance(value, int) else (0, str(value)) for value in values]
    return key.target, key.kernel, fields, key


def recognises(document: Any) -> bool:
    return isinstance(document, dict) and document.get("format") == FORMAT


def read(document: Mapping[str, Any], content: Content) -> None:
    version, entries = document.get("version"), document.get("winners")
    if type(version) is not int or version != VERSION:
        raise BadInput(f"its version is {quoted(version)}, and this release reads {VERSION}")
    if not isinstance(entries, list):
        raise BadInput("it has no list of winners")
    for number, entry in enumerate(entries, 1):
        try:
            content.winners.append(_winner(entry))
        except NotApplicable as reason:
            content.skipped[str(reason)] += 1
        except BadInput as error:
            raise BadInput(f"winner {number}: {error}") from None


def _winner(entry: Any) -> tuple[Winner, list[str]]:
    if not isinstance(entry, dict):
        raise BadInput(f"it must be an object, not {quoted(entry)}")
    target = Target.parse(_text(entry, "target"))
    kernel, source, build = (_text(entry, name).strip() for name in ("kernel", "source", "build"))
    if not (kernel and source and build):
        raise BadInput("its kernel, source and build must not be empty")
    shape, config = _scalars(entry, "shape"), Config(_scalars(entry, "config"))
    time_us, error = _number(entry, "time_us"), _number(entry, "error", least=0)
    default_us = None if entry.get("default_us") is None else _number(entry, "default_us")
    reason = _text(entry, "reason")
    bucketed = entry.get("bucketed", [])
    if not isinstance(bucketed, list) or not all(isinstance(name, str) for name in bucketed):
        raise BadInput(f"bucketed must be a list of field names, not {quoted(bucketed)}")
    # An autotuned kernel is known only once it has been launched, and checks its configs then.
    tunable = None if registry.is_recorded(kernel) else installed(kernel)
    if tunable and source == source_digest(tunable):
        key, bucketed = _checked_key(tunable, shape, config, target), bucketed_fields(tunable)
    else:  # its fields and rules are not known here
        names = [field.name for field in tunable.fields] if tunable else []
        ordered = {name: shape[name] for name in names if name in shape} | shape
        spelled = json.dumps(ordered, separators=(",", ":"))
        key = Key(str(target), tunable.name if tunable else kernel, spelled, source, build)
    return Winner(key._replace(build=build), config, time_us, default_us, error, reason), bucketed


def _checked_key(tunable: Tunable, shape: dict[str, Any], config: Config, target: Target) -> Key:
    bucket = tunable.shape(shape)
    if (key := Key.of(tunable, bucket, target)).bucket != bucket:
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


def _number(entry: Mapping[str, Any], name: str, least: float = 1e-6) -> float:
    value: Any = entry.get(name)
    if type(value) not in (int, float) or not least <= value < 1e15:
        raise BadInput(f"{name} must be a positive number, not {quoted(value)}")
    return float(value)


def _scalars(entry: Mapping[str, Any], name: str) -> dict[str, Any]:
    value = entry.get(name)
    if not isinstance(value, dict) or len(value) > _MOST_FIELDS:
        raise BadInput(
            f"{name} must be an object of up to {_MOST_FIELDS} fields, not {quoted(value)}"
        )
    for field, item in value.items():
        if not (_is_scalar(field) and _is_scalar(item)):
            raise BadInput(f"{name} cannot hold {quoted(field)}: {quoted(item)}")
    return value


def _is_scalar(value: Any) -> bool:
    if isinstance(value, str):
        return len(value) <= _LONGEST_TEXT and value.isprintable()
    if isinstance(value, int):
        return abs(value) <= LARGEST_SIZE**2
    return value is None or (isinstance(value, float) and math.isfinite(value))
