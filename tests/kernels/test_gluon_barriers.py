"""Triton reuses the shared memory of a barrier that no partition waits on.

Using a barrier's memory for anything else without invalidating it is undefined in PTX, and would
show only now and then, on a GPU. So it is looked for in the compiled code.
"""

import re

import pytest
from support.kernels import cross_compile

from tuner import Target
from tuner.core import registry

pytestmark = pytest.mark.slow

PREFILL = {"seqs": 4, "q_len": 2048, "kv_len": 2048, "heads": 8, "kv_heads": 2, "head_dim": 64}
EXPERTS = {"experts": 16, "n": 256, "k": 512, "top_k": 2}


def streamed(m):
    moe = registry.find("moe")
    starts = moe.space(moe.shape({"m": m, **EXPERTS, "dtype": "bf16"}), Target("sm_90", 132)).starts
    return "moe", {"m": m, **EXPERTS}, next(c for c in starts if c["path"] == "streamed")


def swapped(block_m):
    return "moe", {"m": 4096, **EXPERTS}, {"path": "swapped", "block_m": block_m}


def specialized(block_m):
    return "attention", PREFILL, {"schedule": "specialized", "block_m": block_m, "block_n": 32}


def packed(m):
    return "moe", {"m": m, **EXPERTS, "quant": "mxfp4"}, None


@pytest.mark.parametrize(
    ("case", "size"),
    [
        (specialized, 64), (specialized, 192), (streamed, 128), (streamed, 4096), (packed, 32),
        (swapped, 32),
    ],
)  # fmt: skip
def test_every_barrier_that_is_set_up_reaches_a_partition(case, size, tmp_path, monkeypatch):
    kernel, fields, config = case(size)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    cross_compile([(kernel, {**fields, "dtype": "bf16"}, "sm_90:132", config)])
    texts = [path.read_text() for path in tmp_path.glob("*/*.ttgir")]
    (code,) = (text for text in texts if "ttg.warp_specialize" in text)
    before, handed_over = re.match(r"(.*?)ttg\.warp_specialize\((.*?)\)", code, re.S).groups()
    owners = dict(re.findall(r"(%\w+) = ttg\.memdesc_index (%\w+)", before))
    barriers = {owners.get(name, name) for name in re.findall(r"init_barrier (%\w+)", before)}
    assert barriers
    assert barriers <= set(re.findall(r"%\w+", handed_over))
