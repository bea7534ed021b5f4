"""How commands print. Stored text is shown as text: never as markup or terminal controls."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, islice
from typing import Any

import click

from tuner.core.fields import shape_text

_PIPE_WIDTH = 10_000  # a row stays on one line, for grep
_MAX_LAID_OUT_ROWS = 200  # rich takes a millisecond a row, and prints none until it has all
_ROWS_PER_WRITE = 500

MAJORITY_NOTE = (
    "with no reference, the majority of a kernel's configs was taken on trust, and may itself be"
    " wrong; `reference=` on @tuner.autotune settles it"
)

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def say(text: str, *, aside: bool = False) -> None:
    """An aside goes to stderr, so that it never mixes with data."""
    click.echo(printable(text), err=aside)


def print_json(data: Any) -> None:
    click.echo(json.dumps(data, indent=2))


def print_json_rows(rows: Iterable[Any]) -> None:
    """What `print_json` prints for a list of them, as they come."""
    rows, before = iter(rows), "["
    while some := list(islice(rows, _ROWS_PER_WRITE)):
        click.echo(before + json.dumps(some, indent=2)[1:-2], nl=False)
        before = ","
    click.echo("[]" if before == "[" else "\n]")


def print_table(headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """A long table is printed as its rows come, with the widths of the first few hundred."""
    rest = iter(rows)
    body = list(islice(rest, _ROWS_PER_WRITE))
    is_numeric = [
        all(type(row[column]) in (int, float, type(None)) for row in body)
        for column in range(len(headers))
    ]
    if len(body) <= _MAX_LAID_OUT_ROWS:
        _print_laid_out(headers, body, is_numeric)
        return
    texts = ([printable(_cell(value)) for value in row] for row in chain([headers], body, rest))
    some = list(islice(texts, _ROWS_PER_WRITE))
    widths = [max(map(len, column)) for column in zip(*some, strict=True)]
    pairs = zip(is_numeric, widths, strict=True)
    line = "  ".join(f"{{:{'>' if right else '<'}{width}}}" for right, width in pairs)
    while some:
        click.echo("\n".join(line.format(*row).rstrip() for row in some))
        some = list(islice(texts, _ROWS_PER_WRITE))


def _print_laid_out(
    headers: Sequence[str], rows: Sequence[Sequence[Any]], is_numeric: Sequence[bool]
) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for header, right in zip(headers, is_numeric, strict=True):
        table.add_column(header, justify="right" if right else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(_cell(value))) for value in row))
    Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH).print(table)


def gain(time_us: float | None, default_us: float | None) -> str | None:
    return f"{default_us / time_us:.2f}x" if time_us and default_us else None


def _cell(value: Any) -> str:
    if type(value) is str:
        return value
    if isinstance(value, Mapping):
        return shape_text(value)
    if isinstance(value, float):
        return f"{value:.1f}" if abs(value) >= 1 else f"{value:.2g}"
    return "-" if value is None else str(value)
