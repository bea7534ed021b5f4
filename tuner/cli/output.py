"""How commands print. Stored text is shown as text: never as markup or terminal controls."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import click

from tuner.core.fields import shape_text

_PIPE_WIDTH = 10_000  # a row stays on one line, for grep

MAJORITY_NOTE = (
    "with no reference, the majority of a kernel's configs was taken on trust, and may itself be"
    " wrong; `reference=` on @tuner.autotune settles it"
)

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def say(text: str, *, aside: bool = False) -> None:
    """An aside goes to stderr, so that it never mixes with data."""
    click.echo(printable(text), err=aside)


def print_json(data: Any) -> None:
    click.echo(json.dumps(data, indent=2))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table, body = Table(box=None, pad_edge=False), list(rows)
    for column, header in enumerate(headers):
        numeric = all(type(row[column]) in (int, float, type(None)) for row in body)
        table.add_column(header, justify="right" if numeric else "left", overflow="fold")
    for row in body:
        table.add_row(*(Text(printable(_cell(value))) for value in row))
    Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH).print(table)


def gain(time_us: float | None, default_us: float | None) -> str | None:
    return f"{default_us / time_us:.2f}x" if time_us and default_us else None


def _cell(value: Any) -> str:
    if isinstance(value, Mapping):
        return shape_text(value)
    if isinstance(value, float):
        return f"{value:.1f}" if abs(value) >= 1 else f"{value:.2g}"
    return "-" if value is None else str(value)
