"""Long answers start before their last row has been read, and say what short ones would."""

import json

import pytest

from tuner.cli.output import print_json_rows, print_table
from tuner.core.key import Key
from tuner.core.space import Config
from tuner.core.trial import Winner
from tuner.exchange import winners_file


def rows_that_expect_output(capsys, count, printed):
    for number in range(count):
        if number == count - 1:
            printed.append(capsys.readouterr().out)
        yield f"row\x1b{number}", float(number + 1)


@pytest.mark.parametrize("count", [0, 1, 500, 1203])
def test_json_rows_are_one_document(capsys, count):
    printed = []
    print_json_rows(rows_that_expect_output(capsys, count, printed))
    expected = [(f"row\x1b{number}", float(number + 1)) for number in range(count)]
    assert "".join(printed) + capsys.readouterr().out == json.dumps(expected, indent=2) + "\n"
    assert any(printed) == (count > 500)


def test_a_long_table_looks_like_a_short_one(capsys):
    printed = []
    print_table(("name", "us"), rows_that_expect_output(capsys, 1203, printed))
    lines = (printed[0] + capsys.readouterr().out).splitlines()
    assert printed[0] and len(lines) == 1204
    print_table(("name", "us"), [("row\x1b0", 1.0), ("row\x1b100", 101.0)])
    assert capsys.readouterr().out.splitlines() == [lines[0], lines[1], lines[101]]


def test_a_large_export_is_whole_and_starts_before_its_last_winner(monkeypatch):
    monkeypatch.setattr(winners_file, "MAX_SORTED", 100)
    keys = (Key("cpu", "toy", json.dumps({"n": n}), "source", "build") for n in range(1200))
    pieces = winners_file.pieces((Winner(key, Config(), 1.0, 2.0, 0.0, "") for key in keys), None)
    start = next(pieces) + next(pieces)
    assert keys.gi_frame is not None
    entries = json.loads(start + "".join(pieces))["winners"]
    assert [entry["shape"]["n"] for entry in entries] == list(range(1200))
