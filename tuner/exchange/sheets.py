"""Splits a CSV into rows, whichever separator a spreadsheet gave it."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

from tuner.core.errors import BadInput, quoted
from tuner.core.fields import Size

MOST_ROWS = 100_000

_SEPARATORS = ",;\t|"
_TITLE_ROWS = 50  # so many may stand above the first row that tells the format
_NO_DATA = re.compile(r"#.+|(grand |sub)?totals?:?|sum:?", re.DOTALL)
_GROUPED = re.compile(r"[1-9][0-9]{0,2}(?:[,.'’\s][0-9]{3})+")


class Row(NamedTuple):
    line: int
    cells: list[str]  # stripped, and in lower case


def rows_from(text: str, is_first: Callable[[list[str]], bool]) -> Iterator[Row] | None:
    """The rows that are not blank, from the one that `is_first` accepts; None if there is none."""
    for separator in _SEPARATORS:
        try:
            start = islice(_rows(text, separator), _TITLE_ROWS)
            first = next((row for row in start if is_first(row.cells)), None)
        except BadInput:
            continue
        if first is not None:
            return (row for row in _rows(text, separator) if row.line >= first.line)
    return None


def _rows(text: str, separator: str) -> Iterator[Row]:
    lines = io.StringIO(text, newline=None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            if reader.line_num > MOST_ROWS:
                raise BadInput(f"it is too large: the limit is {MOST_ROWS} lines")
            cleaned = [cell.strip().lstrip("\ufeff").lower() for cell in cells]
            if any(cleaned) and not _NO_DATA.fullmatch(cleaned[0]):
                yield Row(reader.line_num, cleaned)
    except csv.Error as error:
        raise BadInput(f"line {reader.line_num}: {error}") from None


def whole_number(name: str, cell: str) -> int:
    """Also as a spreadsheet formats it: 5,120 or 64.0."""
    if re.fullmatch(r"[0-9]{1,3}[.,]000", cell):
        raise BadInput(f"{name} is {quoted(cell)}, which is ambiguous; write it with digits only")
    digits = re.sub(r"[.,]0{1,2}$", "", cell)
    if _GROUPED.fullmatch(digits):
        digits = re.sub(r"[^0-9]", "", digits)
    return Size(name, least=1).parse(digits)
