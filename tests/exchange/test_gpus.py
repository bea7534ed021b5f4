"""What `--target` takes, and what a chip that is not in the table can do."""

import pytest

from tuner import BadInput, Target
from tuner.exchange.gpus import GPUS, resolve_target


def resolved(text, *at_hand, **options):
    return str(resolve_target(text, lambda: map(Target.parse, at_hand), **options))


@pytest.mark.parametrize(
    ("text", "target"),
    [
        ("gfx942:38", "gfx942:38"),
        ("cpu", "cpu"),
        ("mi300x", "gfx942:304"),
        (" AMD Instinct MI300A", "gfx942:228"),
        ("gfx950", "gfx950:256"),
        ("l4", "sm_89:58"),
        ("a100", "sm_80:108"),
        ("h100-pcie", "sm_90:114"),
        ("RTX 4090", "sm_89:128"),
        ("7900xtx", "gfx1100:96"),
        ("gb10", "sm_121:48"),
        *((gpu.name, gpu.target) for gpu in GPUS),
    ],
)
def test_a_name_with_one_meaning(text, target):
    assert resolved(text) == target


def test_what_is_at_hand_decides_between_several():
    assert resolved("gfx942", "gfx942:38", "sm_90:132") == "gfx942:38"
    assert resolved("h100", "sm_90:132", "sm_90:78") == "sm_90:132"
    assert resolved("mi300x", "gfx942:228") == "gfx942:304"
    assert resolved("gfx942", need_units=False).startswith("gfx942:")
    assert resolved("h100", need_units=False).startswith("sm_90:")


@pytest.mark.parametrize(
    ("text", "at_hand", "cause"),
    [
        ("gfx942", (), r"gfx942:228 \(MI300A\), gfx942:304 \(MI300X, MI325X"),
        ("gfx942", ("gfx942:38", "gfx942:76"), "choose from gfx942:38, gfx942:76$"),
        ("h100", (), "sm_90:114 .* sm_90:132"),
        ("gfx1100", (), r"gfx1100:96 .*gfx1100:70 .*gfx1100:84"),
        ("gfx1103", (), "give gfx1103:UNITS"),
        ("a30", (), "give sm_80:UNITS"),
        *((junk, (), "not ARCH:UNITS") for junk in ("", "rtx", "nvidia", "gfx942:0", "mi300x:304")),
    ],
)
def test_the_choices_are_listed_and_nothing_is_guessed(text, at_hand, cause):
    with pytest.raises(BadInput, match=cause):
        resolved(text, *at_hand)


@pytest.mark.parametrize(
    "pair",
    [
        "sm_103:sm_100",
        "sm_121:sm_120",
        "sm_87:sm_86",
        "sm_130:sm_120",
        "gfx941:gfx942",
        "gfx951:gfx950",
        "gfx1153:gfx1151",
        "gfx1250:gfx1201",
        "gfx1310:gfx1201",
    ],
)
def test_a_newer_chip_keeps_its_familys_abilities(pair):
    new, known = (Target(arch, 1).chip for arch in pair.split(":"))
    assert new == known


def test_an_older_chip_is_promised_nothing():
    assert {Target(arch, 1).chip.matrix for arch in ("gfx906", "gfx90c", "gfx1030")} == {"none"}
    assert Target("sm_75", 1).chip.fp8 == "none"
