"""A database's name: `<lineage>.<generation>.<random>`, or only a random lineage at first.

Each rebuild and each end of a ban gives it a new name. Its backups are still known by the lineage.
"""

import re
import uuid

Stamp = tuple[str, int]  # a database's name, and its revision

_RENAMED = re.compile(r"([^.]+)\.([0-9]{1,18})\.\w+")


def renamed(*names: str) -> str:
    """Of the first one's lineage, and later than all."""
    generation = 1 + max(_parts(name)[1] for name in names)
    return f"{_parts(names[0])[0]}.{generation}.{uuid.uuid4().hex}"


def is_later(stamp: Stamp, other: Stamp) -> bool:
    """False if they are of different lineages."""
    (lineage, generation), (its_lineage, its_generation) = _parts(stamp[0]), _parts(other[0])
    return lineage == its_lineage and (generation, stamp[1]) > (its_generation, other[1])


def _parts(name: str) -> tuple[str, int]:
    match = _RENAMED.fullmatch(name)
    return (match[1], int(match[2])) if match else (name, 0)
