"""Checkpoints of each quantized format, in the real vLLM on the interpreter."""

import json
import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from integrations.vllm.test_vllm import HOST, server  # noqa: F401
from support.installation import ROOT, finish

# What tuner serves on one rank, and on each of two. A row as long as a group is keyed as one.
INT4, NVFP4 = ["linear int4_g128", "moe int4_g128"], ["linear nvfp4", "moe nvfp4"]
QUANTS = {
    "gptq": INT4,
    "awq": INT4,
    "compressed": ["linear int4_g32", "moe int4_g32"],
    "compressed_zeros": ["linear int4_channel", *INT4],
    "compressed_mxfp4": ["linear mxfp4", "moe mxfp4"],
    "compressed_nvfp4": NVFP4,
    "modelopt": NVFP4,
    "gpt_oss": ["moe mxfp4"],
    "mla": ["linear nvfp4"],
    **{name: [f"linear {name}"] for name in ("fp8_tensor", "fp8_channel", "fp8_block")},
}
SPLIT_QUANTS = {
    "awq": ["linear int4_g128", "linear int4_g64", "moe int4_g64"],
    "gptq_channel": ["linear int4_g128", "linear int4_g64", "moe int4_channel"],
    "modelopt": NVFP4,
    "gpt_oss": ["moe mxfp4"],
}


def start(installation, *scenarios, **variables):
    paths = os.pathsep.join([installation.environment["PYTHONPATH"], str(ROOT / "tests")])
    script = HOST / "quantized_scenarios.py"
    return installation.spawn(
        "-m", "tuner", "run", "--", sys.executable, script, *scenarios,
        TUNER_VLLM="attention,moe,linear", PYTHONPATH=paths, **variables,
    )  # fmt: skip


def findings(process):
    done = finish(process)
    (found,) = (line for line in done.stdout.splitlines() if line.startswith("FOUND"))
    return json.loads(found.removeprefix("FOUND")), done.stdout + done.stderr


def assert_twins(found, quants):
    assert {name: found[name]["quants"] for name in quants} == quants
    for name in quants:
        # Activations are in fp8, in bf16 or in fp16, and the twin's in float32.
        assert found[name]["error"] < (0.1 if "fp8" in name else 0.03 if "oss" in name else 4e-3)
        assert not found[name]["stray"], name


@pytest.mark.slow
def test_each_format_gives_the_logits_of_its_dequantized_twin(server):  # noqa: F811
    found, log = findings(start(server, *QUANTS, "declined", "choices"))
    assert_twins(found, QUANTS)
    assert found["declined"]["error"] < 0.1
    assert found["gptq"]["compiled"] == found["fp8_tensor"]["compiled"] == [True]
    # By [is causal, returns the log-sum-exp, reads the compressed cache, was foretold].
    assert found["mla"]["calls"] == [[0, 1, 0, 1], [1, 0, 0, 1], [1, 0, 1, 1], [1, 1, 0, 1]]
    ours = {name for name, method in found["choices"].items() if "Tuner" in method}
    # Of the three, vLLM has a kernel that runs on this platform for AWQ alone.
    assert ours == {"large_groups", "unforced_gptq", "unforced_nvfp4"}
    for cause in ("has no 8-bit integer weights", "has no act-order", "groups of 16 do not fit"):
        assert cause in log
    assert found["choices"]["unforced_awq"] == "they use AutoAWQLinearMethod"


@pytest.mark.slow
def test_two_ranks_split_groups_scales_and_experts(server):  # noqa: F811
    with socket.create_server(("127.0.0.1", 0)) as free:
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    ranks = [
        start(server, *SPLIT_QUANTS, WORLD_SIZE="2", RANK=rank, LOCAL_RANK=rank, **group)
        for rank in "01"
    ]
    with ThreadPoolExecutor() as pool:
        for found, _ in pool.map(findings, ranks):
            assert_twins(found, SPLIT_QUANTS)
