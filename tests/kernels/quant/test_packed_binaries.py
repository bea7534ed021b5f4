"""The main loop on 4-bit weights as compiled for Hopper, and the check of its wgmmas."""

import json
import os
import re
import subprocess
import sys

import pytest
from support.kernels import ROOT

from tuner.kernels.runtime.sass import has_wgmma_race

FIRST, SECOND = (f"HGMMA.64x16x16.F32.BF16 R24, R{a}, gdesc[UR4], R24, gsb0" for a in (32, 36))
WAIT_FOR_ALL, WAIT_FOR_ONE = (f"WARPGROUP.DEPBAR.LE gsb0, 0x{left}" for left in (0, 1))


@pytest.mark.parametrize(
    ("loop", "is_race"),
    [
        (["HMUL2 R39, R2, R3", FIRST, SECOND, WAIT_FOR_ALL], False),
        (["HMUL2 R35, R2, R3", FIRST, SECOND, WAIT_FOR_ONE], False),
        (["HMUL2 R39, R2, R3", FIRST, SECOND, WAIT_FOR_ONE], True),
        (["HMUL2 R35, R2, R3", FIRST.removesuffix(", gsb0"), SECOND, WAIT_FOR_ONE], True),
        ([WAIT_FOR_ALL, "HMUL2 R39, R2, R3", FIRST, SECOND], False),
        (["@P0 BRA 0x20", WAIT_FOR_ALL, "@P1 MOV R32, R2", FIRST], True),
        (["LDS.64 R30, [R2]", "STS [R32], R33", FIRST], False),
        (["LDSM.16.M88.4 R30, [R2]", FIRST], True),
    ],
)
def test_no_register_is_written_while_a_wgmma_reads_it(loop, is_race):
    assert has_wgmma_race([*loop, "@P2 BRA 0x0", WAIT_FOR_ALL, "EXIT"]) == is_race


_DISASSEMBLE = """
import json, sys
from tuner import Target
from tuner.core import registry
from tuner.kernels.runtime import offline, sass

(kernel, fields, changes), target = json.load(sys.stdin), Target("sm_90", 132)
tunable, listings, binary_of = registry.find(kernel), [], offline.binary_of
offline.binary_of = lambda each: listings.append(sass.disassemble(each)) or binary_of(each)
shape = tunable.shape({**fields, "dtype": "bf16"})
config = tunable.default(shape, target)
config = config if changes is None else tunable.fallbacks(shape, target)[0].but(**changes)
binaries = tunable.compile(shape, config, target, None)
print(json.dumps([[b.spills, code] for b, code in zip(binaries, listings) if b.matrix_unit]))
"""
LINEAR = {"n": 51200, "k": 5120, "quant": "int4_g128"}
GPT_OSS = {"experts": 32, "n": 2880, "k": 2880, "top_k": 4, "activation": "swigluoai"}


def compiled(case):
    """The spills and instructions of the default's binaries, or with changes the portable ones."""
    listings = subprocess.check_output(
        [sys.executable, "-c", _DISASSEMBLE], input=json.dumps(case),
        env={**os.environ, "TRITON_INTERPRET": "0"}, cwd=ROOT, text=True,
    )  # fmt: skip
    return json.loads(listings)


def main_loop(code):
    loops = (
        code[int(branch[1], 16) // 16 : end + 1]
        for end, instruction in enumerate(code)
        if (branch := re.search(r"BRA (0x\w+)", instruction))
    )
    return "\n".join(min((loop for loop in loops if "HGMMA" in "".join(loop)), key=len))


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        ("linear", {"m": 1, **LINEAR}, {}),
        ("linear", {"m": 4096, **LINEAR}, {"block_n": 256, "overlap": True}),
        ("moe", {"m": 16, **GPT_OSS, "quant": "mxfp4"}, {}),
    ],
)
def test_weights_are_unpacked_in_registers_beside_wgmmas_that_run_back_to_back(case):
    binaries = compiled(case)
    assert len(binaries) == 1 + (case[0] == "moe")
    for spills, code in binaries:
        loop = main_loop(code)
        assert not spills and not has_wgmma_race(code)
        assert len(re.findall(r"gsb0, 0x0(?:(?!gsb0, 0x0).)*?HGMMA", 2 * loop, re.DOTALL)) <= 2
        assert not re.search(r"\b(LDG|STS)\b", loop), "a load or a layout is not pipelined"


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        ("linear", {"m": 16, **LINEAR}),
        ("linear", {"m": 4096, **LINEAR}),
        ("moe", {"m": 16, **GPT_OSS, "quant": "mxfp4"}),
        ("moe", {"m": 4096, **GPT_OSS, "quant": "mxfp4"}),
    ],
)
def test_ptxas_neither_serializes_specialized_tiles_nor_takes_them_for_divergent(case):
    """Small changes to the loops bring on either, and the results stay right."""
    ((spills, code),) = compiled((*case, None))
    loop = main_loop(code)
    assert spills < 16 and not has_wgmma_race(code)
    assert loop.count("HGMMA") == 4 * loop.count("WARPGROUP.DEPBAR")
    assert not re.search(r"\b(R2UR|LDL|LDG|STS)\b", loop)
