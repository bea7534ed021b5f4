"""Odd files, and files that are built to take memory."""

import os
import tracemalloc

import pytest

from tuner.core.errors import BadInput
from tuner.exchange import files
from tuner.exchange.importing import read_files

GOOD = "M,N,K\n1,2,3\n"
HEAD = '{"format": "tuner-winners", "version": 1, "winners": ['


def test_an_odd_file_costs_only_itself_and_is_named(site, write, tmp_path):
    folder = write("good.csv", GOOD).parent
    write(".git/ignored.json", "{")
    os.truncate(write("huge.csv", GOOD), files.MAX_FILE_BYTES + 1)
    os.mkfifo(folder / "pipe.json")
    (folder / "link.json").symlink_to("nowhere")
    (tmp_path / "nothing").mkdir()
    causes = {
        write("cut.json", HEAD).name: "truncated",
        write("config.json", '{"hidden_size": 8}').name: "not from `tuner export`",
        write("blank.csv", "\n").name: "empty",
        write("image.csv", b"\x89PNG\0\0").name: "not text",
        write("wide.json", f"{HEAD}]}}".encode("utf-16")[:-1]).name: "not text",
        "huge.csv": "too large",
        "pipe.json": "not a regular file",
        "link.json": "broken link",
        "nothing": "holds no JSON or CSV",
    }
    report = site.json("import --target gfx942:304", folder, tmp_path / "nothing")
    rows = {row["path"].rpartition("/")[2]: row for row in report["files"]}
    assert report["queued"] == rows.pop("good.csv")["shapes"] == 1
    assert rows.keys() == causes.keys()
    for name, cause in causes.items():
        assert [(cause in why, count) for why, count in rows[name]["skipped"].items()] == [
            (True, 1)
        ]


def test_without_a_readable_file_nothing_is_stored(site, write):
    said = site.refusal("import", write("a.json", HEAD), write("b.csv", ""))
    assert "a.json: it is truncated" in said
    assert "none of the 2 files" in said
    assert not site.home.exists()


def test_a_mistyped_path_ends_the_import(write, tmp_path):
    with pytest.raises(BadInput, match=r"typo\.json: it cannot be read"):
        read_files([write("good.csv", GOOD), tmp_path / "typo.json"])


@pytest.mark.parametrize(
    ("head", "unit"),
    [("[", "{},"), (HEAD, "{},"), (HEAD, "[],"), ("[", '"ab",'), ("M,N,K\n", "ab,"), ("", "ab\n")],
)
def test_memory_stays_near_the_size_of_the_file(write, head, unit):
    path = write("large.json", head + unit * 3_000_000)
    tracemalloc.start()
    try:
        with pytest.raises(BadInput, match=r"too large|more than"):
            read_files([path])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < files.MAX_FILE_BYTES + 2 * path.stat().st_size  # the first is the read's buffer


@pytest.mark.slow
def test_running_out_of_memory_is_one_files_problem(site, write):
    path = write("large.json", HEAD + '"ab",' * 9_000_000 + "0]}")
    code = f"""
        import pathlib, psutil, resource
        from tuner.exchange.importing import read_files
        limit = psutil.Process().memory_info().vms + 300 * 2**20
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        for content in read_files([pathlib.Path({str(write("small.csv", GOOD).parent)!r})]):
            print(content.path.name, len(content.shapes), content.problem)
    """
    assert site.python(code).stdout.splitlines() == [
        f"{path.name} 0 there is not enough memory to read it",
        "small.csv 1 None",
    ]
