"""Checkpoints of each quantized format, in the real vLLM on the interpreter."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from integrations.vllm.test_vllm import (  # noqa: F401
    HOST,
    RELEASES,
    assert_binaries_were_forecast,
    server,
)
from support.installation import finish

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
    script = HOST / "quantized_scenarios.py"
    return installation.spawn(
        "-m", "tuner", "run", "--", sys.executable, script, *scenarios,
        TUNER_VLLM="attention,moe,linear", **variables,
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


def assert_fp8_weights_are_shared(raced, preloaded):
    (seen,) = raced["answers"]
    assert max(raced["error"], preloaded["error"]) < 0.1
    assert seen["rows"]["ours"] == [1]
    assert min(seen["rows"]["theirs"]) == 3
    assert seen["compiled"] == [True]
    assert seen["difference"] < 1e-2
    won, fallen_back = seen["log"]
    assert "4 layers on tuner's kernel, 1 on vLLM's (they use vLLM" in won
    assert "3 layers on tuner's kernel" in fallen_back
    assert "it broke" in fallen_back
    assert preloaded["answers"] == ["linear: 5 layers on tuner's kernel, 0 on vLLM's"]
    assert preloaded["shared"] == ["ours"] * preloaded["has_cache"]


def assert_the_block_gemm_was_forecast(found):
    (seen,) = found["answers"]
    assert found["error"] < 0.1
    assert seen["lookups_in_races"] == [0]
    assert seen["uncontested"] == []
    assert seen["kept"] == seen["configs"] == seen["made"] != []


def assert_drafts_were_forecast(hybrid, mla):
    # The twins' caches are not in fp8.
    assert hybrid["error"] < 0.15
    assert mla["error"] < 0.06
    assert hybrid["pages"] in ([544, 1088], [1088, 2176])
    assert mla["pages"] == [16]
    assert hybrid["misses"] == mla["misses"] == []


def assert_vllms_kernels_were_warmed(hybrid, mla):
    """In vLLM 0.24. The warm-up of a later one is in its GPU worker, which does not run here."""
    sampler = {"rejection_greedy_sample", "rejection_random_sample", "sample_recovered_tokens"}
    wanted = {f"{name}_kernel" for name in (*sampler, "expand", "_compute_slot_mapping")}
    for found in (hybrid, mla):
        assert wanted <= set(found["warm"]) - set(found["late"])
        assert found["at_start"].count("_topk_topp_kernel") == 3
    assert {"_causal_conv1d_fwd_kernel", "chunk_fwd_kernel_o"} <= set(hybrid["warm"])
    assert hybrid["at_start"].count("_zero_kv_blocks_kernel") == 3


@pytest.mark.slow
def test_each_format_gives_the_logits_of_its_dequantized_twin(server, request):  # noqa: F811
    others = "fp8_scenarios:raced", "fp8_scenarios:preloaded", "drafted_scenarios:drafted"
    cached, packed = "fp8_scenarios:preloaded_experts", "fp8_scenarios:preloaded_4_bit"
    scenarios = "declined", "choices", *others, cached, packed, "fp8_scenarios:on_block_gemm"
    found, log = findings(start(server, *QUANTS, *scenarios, "fp8_scenarios:autotuned"))
    assert "autotunes only after" in found["fp8_scenarios:autotuned"]["answers"][0]
    assert_the_block_gemm_was_forecast(found["fp8_scenarios:on_block_gemm"])
    assert "vllm preload" in found[packed]
    assert found[cached] == ["TunerExperts", "Shuffling", "Shuffling", "TunerExperts"]
    assert_twins(found, QUANTS)
    raced, preloaded, drafted = map(found.get, others)
    assert_fp8_weights_are_shared(raced, preloaded)
    assert_drafts_were_forecast(**drafted)
    served = [each["calls"] for each in (*drafted.values(), found["mla"])]
    calls = {name: [call for each in served for call in each[name]] for name in served[0]}
    assert_binaries_were_forecast(server, calls)
    if "0.24" in request.node.callspec.id:
        assert_vllms_kernels_were_warmed(**drafted)
    assert "failed in the engine" not in log
    assert found["declined"]["error"] < 0.1
    assert found["gptq"]["compiled"] == found["fp8_tensor"]["compiled"] == [True]
    # By [is causal, returns the log-sum-exp, reads the compressed cache, was foretold].
    assert found["mla"]["kinds"] == [[0, 1, 0, 1], [1, 0, 0, 1], [1, 0, 1, 1], [1, 1, 0, 1]]
    assert found["mla"]["parts"] == [True]
    assert found["mla"]["short_prompts"] == [512, 32, 32]  # Hopper, with an fp8 cache, and MI300X
    assert found["mla"]["fallen_back"] < 4e-3
    ours = {name for name, method in found["choices"].items() if "Tuner" in method}
    # Of the three, vLLM has a kernel that runs on this platform for AWQ alone.
    assert ours == {"large_groups", "unforced_gptq", "unforced_nvfp4"}
    for cause in ("has no 8-bit integer weights", "has no act-order", "groups of 16 do not fit"):
        assert cause in log
    assert found["choices"]["unforced_awq"] == "they use AutoAWQLinearMethod"


@pytest.mark.slow
@pytest.mark.parametrize("server", RELEASES[-1:] or [None], ids=["newest"], indirect=True)
def test_two_ranks_split_groups_scales_and_experts(server):  # noqa: F811
    from support.vllm_server import reserve_port

    with reserve_port() as reservation, ThreadPoolExecutor() as pool:
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(reservation.getsockname()[1])}
        ranks = [
            start(server, *SPLIT_QUANTS, WORLD_SIZE="2", RANK=rank, LOCAL_RANK=rank, **group)
            for rank in "01"
        ]
        for found, _ in pool.map(findings, ranks):
            assert_twins(found, SPLIT_QUANTS)
