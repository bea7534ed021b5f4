"""Splits a CSV into rows, and reads its numbers, however a spreadsheet has saved them."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from tuner.core.errors import BadInput, quoted
from tuner.core.fields import Size

MAX_LINES = 100_000

_MAX_LINE_LENGTH = 16_384
_MAX_LINES_PER_ROW = 32  # a quoted cell may hold line breaks
_MAX_TITLE_ROWS = 50  # above the first row that tells the format
_DELIMITERS = ",;\t|"
_NO_DATA = re.compile(r"#.+|(grand |sub)?totals?:?|sum:?", re.DOTALL)
_GROUPED = re.compile(r"[1-9][0-9]{0,2}(?:[,.'’\s][0-9]{3})+")


class Row(NamedTuple):
    line: int
    cells: list[str]  # stripped, and in lower case
    problem: str | None = None


def split_lines(text: str) -> list[str]:
    lines = re.split(r"\r\n?|\n", text, maxsplit=MAX_LINES)
    if len(lines) > MAX_LINES and lines.pop():
        raise BadInput(f"it is too large: the limit is {MAX_LINES} lines")
    return lines


def rows_from(lines: Sequence[str], is_first: Callable[[list[str]], bool]) -> Iterator[Row] | None:
    """The rows that are not blank, from the one that `is_first` accepts; None if there is none."""
    for delimiter in _DELIMITERS:
        for row in islice(_rows(lines, delimiter, 0), _MAX_TITLE_ROWS):
            if is_first(row.cells):
                return _rows(lines, delimiter, row.line - 1)
    return None


def _rows(lines: Sequence[str], delimiter: str, index: int) -> Iterator[Row]:
    while index < len(lines):
        if len(lines[index]) > _MAX_LINE_LENGTH:
            yield Row(index + 1, [], f"it has more than {_MAX_LINE_LENGTH} characters")
            index += 1
            continue
        cells, span = _split(lines[index : index + _MAX_LINES_PER_ROW], delimiter)
        cells = [cell.strip().strip("\ufeff\0").lower() for cell in cells]
        if any(cells) and not _NO_DATA.fullmatch(cells[0]):
            yield Row(index + 1, cells)
        index += span


def _split(lines: Sequence[str], delimiter: str) -> tuple[list[str], int]:
    """The first row, and how many lines it spans. A stray quote spoils only its own line."""
    bounded = (line[:_MAX_LINE_LENGTH] + "\n" for line in lines)
    reader = csv.reader(bounded, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        return next(reader), reader.line_num
    except csv.Error:
        return next(csv.reader(lines[:1], delimiter=delimiter, skipinitialspace=True)), 1


def whole_number(name: str, cell: str) -> int:
    """Also as a spreadsheet formats it: 5,120 or 64.0."""
    if re.fullmatch(r"[0-9]{1,3}[.,]000", cell):
        raise BadInput(f"{name} is {quoted(cell)}, which is ambiguous; write it with digits only")
    digits = re.sub(r"[.,]0{1,2}$", "", cell)
    if _GROUPED.fullmatch(digits):
        digits = re.sub(r"[^0-9]", "", digits)
    return Size(name, least=1).parse(digits)
