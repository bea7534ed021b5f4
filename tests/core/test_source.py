import pytest

from tuner.core.source import code_digest, import_closure

CODE = '''"""The module."""

LIMIT = 448  # of e4m3


def kernel(x):  # a note
    """What it does.

    At length, with "quotes" and a # sign.
    """
    # why
    return asm(
        """mov.b32 $0, 1; # in a string""",
        {"key":
            """value"""
        },
        '#1',
    )
'''


def digest_of(folder, text, name="kernel.py"):
    file = folder / f"{len(list(folder.iterdir()))}{name}"
    file.write_bytes(text.encode())
    return code_digest([file])


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        ("The module", "Other words", False),
        ("of e4m3", 'it\'s "new"', False),
        ("  # a note", "", False),
        ('"""The module', '# A licence.\n\n"""The module', False),
        ("# a note\n", "\n    # above the docstring\n", False),
        ("At length", "In short", False),
        ("    # why\n", "\n\n", False),
        ("\n", "\r\n", False),
        ("448", "240", True),
        ("in a string", "changed", True),
        ("value", "other", True),
        ("#1", "#2", True),
        ("    return", "        return", True),
    ],
)
def test_only_code_counts(tmp_path, old, new, counts):
    assert old in CODE
    assert (digest_of(tmp_path, CODE) != digest_of(tmp_path, CODE.replace(old, new))) == counts


def test_all_of_a_file_in_another_language_counts(tmp_path):
    assert digest_of(tmp_path, "#define N 1", "k.cu") != digest_of(tmp_path, "#define N 2", "k.cu")


def test_imports_are_followed_in_every_spelling(tmp_path):
    files = {
        "__init__.py": "",
        "kernel.py": """
import os, own.plain as plain
from own import submodule
from own.tiles import (
    A,  # import own.commented
    B as C,
)
from .parts import deep

def plan():
    from own.late import f
""",
        **dict.fromkeys(["plain.py", "submodule.py", "late.py", "commented.py", "limits.py"], ""),
        "tiles.py": "from own.kernel import plan",
        "parts/__init__.py": "",
        "parts/deep.py": "from ..limits import MAX\nfrom tuner.core.errors import BadInput",
    }
    for name, text in files.items():
        (tmp_path / "own" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "own" / name).write_text(text)
    found = import_closure("own.kernel", tmp_path / "own" / "kernel.py")
    expected = {"kernel", "plain", "submodule", "tiles", "deep", "late", "limits"}
    assert sorted(path.stem for path in found) == sorted(expected)
