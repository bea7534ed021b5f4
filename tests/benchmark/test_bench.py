"""`tuner bench` on the interpreter, beside stand-ins for the peers that need a GPU."""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path
from statistics import geometric_mean
from types import SimpleNamespace

import pytest
import torch
from support.installation import ROOT, Installation

from tuner.benchmark import suite, workloads
from tuner.benchmark.offline import OFFLINE
from tuner.benchmark.results import Results, Row
from tuner.benchmark.runner import Runner
from tuner.benchmark.tables import tables
from tuner.core import registry
from tuner.core.target import Device, Target
from tuner.kernels.runtime.plan import Call
from tuner.kernels.runtime.tensors import operand_of

RELEASES = list(filter(None, os.environ.get("TUNER_TEST_VLLM", "").split(os.pathsep)))
MODULES = {
    "vllm/__init__.py": "",
    "vllm/model_executor/layers/fused_moe/fused_moe.py": "from peer_standins import fused_experts",
    "vllm/v1/attention/ops/triton_unified_attention.py": (
        "from peer_standins import unified_attention"
    ),
    "vllm/vllm_flash_attn.py": (
        "from peer_standins import vllm_varlen as flash_attn_varlen_func\n"
        "def fa_version_unsupported_reason(fa_version): return None"
    ),
    "flash_attn.py": "from peer_standins import flash_varlen as flash_attn_varlen_func",
}

GROUP_SIZES = {
    "linear-decode": 15, "linear-prefill": 5, "attention-decode": 8, "attention-prefill": 6,
    "moe-decode": 15, "moe-prefill": 10, "linear-middle": 12, "attention-mixed": 6, "mla-decode": 6,
    "fp8-linear-decode": 9, "fp8-linear-prefill": 6, "fp8-moe-decode": 6, "fp8-moe-prefill": 4,
    "int4-linear-decode": 9, "int4-linear-prefill": 6, "int4-moe-decode": 6, "int4-moe-prefill": 4,
    "nvfp4-linear-decode": 6, "nvfp4-linear-prefill": 4, "nvfp4-moe-decode": 6,
    "nvfp4-moe-prefill": 4, "mxfp4-moe-decode": 6, "mxfp4-moe-prefill": 4,
}  # fmt: skip


@pytest.fixture
def peers(site, tmp_path):
    """The folder in which `site` finds the stand-ins."""
    folder = tmp_path / "peers"
    for name, code in MODULES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(code)
    shutil.copy(Path(__file__).with_name("peer_standins.py"), folder)
    site.environment["PYTHONPATH"] += os.pathsep + str(folder)
    return folder


@pytest.mark.slow
def test_every_16_bit_group_is_timed_beside_its_peers(site, peers, tmp_path):
    saved = tmp_path / "new" / "bench.json"
    results = site.json(
        "bench --output", saved, VLLM_TUNED_CONFIG_FOLDER=str(tmp_path), TUNER_VLLM="kernels"
    )
    assert json.loads(saved.read_text()) == results
    assert (results["target"], list(results["absent"])) == ("cpu", ["flash_mla", "vllm_mla"])
    expected = {
        "linear": ["blas"],
        "attention": ["vllm_fa3", "flash_attn", "vllm_attention"],
        "moe": ["vllm_moe"],
        "mla": ["vllm_fa3"],
    }
    assert [row["group"] for row in results["rows"]] == list(GROUP_SIZES)[:9]
    for row, group in zip(results["rows"], results["groups"], strict=True):
        names = expected[row["group"].partition("-")[0]]
        assert list(row["peers"]) == names, row["left_out"]
        assert (row["source"], row["backend"]) == ("default", "triton")
        assert 0 < row["error"] < 2e-3
        assert group["peer"] == names[0]
        assert group["least"] == row["peers"][group["peer"]]["time_us"] / row["time_us"]


@pytest.mark.slow
def test_the_run_outlives_peers_that_are_missing_or_wrong_or_crash(site, peers):
    (peers / "flash_attn.py").write_text("raise ImportError('undefined symbol')")
    (peers / "vllm/vllm_flash_attn.py").write_text("import _vllm_fa3_C")
    shutil.rmtree(peers / "vllm/v1")
    command = "bench --only attention-prefill --only MoE --markdown"
    text = site.run(command, STANDIN_FLAWED="1").stdout
    assert "| attention-prefill | SDPA, unpaged | 1 |" in text
    assert "| moe-decode | none | 0 | - | - |" in text
    assert "FlashAttention-3: _vllm_fa3_C is not installed" in text
    assert "flash-attn, unpaged: ImportError: undefined symbol" in text
    assert "2: vLLM's Triton MoE: its result is wrong" in text
    assert "130 on, where it broke its process: Aborted" in text
    assert "| moe-prefill | none | 0 | - | - |" in text
    assert "the times mean nothing" in text
    assert "linear" not in text


@pytest.mark.slow
def test_an_import_that_crashes_costs_only_its_peer(site, peers):
    (peers / "flash_attn.py").write_text("import os; os.abort()")
    results = site.json("bench --only attention-prefill")
    assert results["absent"] == {"flash_attn": "its import broke the process: Aborted"}
    assert list(results["rows"][0]["peers"]) == ["vllm_fa3", "vllm_attention"]


@pytest.mark.slow
def test_quantized_cases_run_without_any_peer(site):
    results = site.json("bench --only fp8-moe-decode --only mxfp4-moe-decode --only nvfp4-linear")
    assert [row["failure"] for row in results["rows"]] == [None] * 4
    assert set(results["absent"]) == {"marlin", "matmul_ogs", "vllm_moe"}


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: Path(folder).name)
def test_peers_are_called_as_a_real_vllm_takes_them(site, release, tmp_path):
    folders = site.environment["PYTHONPATH"], ROOT / "tests" / "support" / "vllm_host", release
    variables = {
        "PYTHONPATH": os.pathsep.join(map(str, folders)), "TRITON_INTERPRET": "1",
        "CUDA_VISIBLE_DEVICES": "", "VLLM_CACHE_ROOT": str(tmp_path / "vllm"),
    }  # fmt: skip
    command = sys.executable, Path(__file__).with_name("vllm_peers.py"), tmp_path / "errors.json"
    subprocess.run(command, env=site.environment | OFFLINE | variables, check=True, timeout=600)
    found = json.loads(command[-1].read_text())
    assert set(found.pop("absent")) == {"vllm_fa3", "flash_attn"}
    passed = {
        case: [name for name, error in errors.items() if isinstance(error, float)]
        for case, errors in found.items()
    }
    assert passed == {
        "linear none": ["blas"],
        "attention none": ["vllm_attention", "sdpa"],
        "moe none": ["vllm_moe"],
        "mla none": ["flash_mla", "vllm_mla", "sdpa"],
        "fp8-linear fp8_block": ["deep_gemm", "cutlass", "vllm_fp8"],
        "fp8-linear fp8_tensor": ["cutlass"],
        "fp8-linear fp8_channel": ["cutlass"],
        "fp8-moe fp8_block": ["vllm_moe"],
        "fp8-moe fp8_tensor": ["vllm_moe"],
        "fp8-moe fp8_channel": ["vllm_moe"],
        "int4-linear int4_g64": ["marlin", "machete", "vllm_int4"],
        "int4-moe int4_g64": ["marlin_moe", "vllm_moe"],
        "nvfp4-linear nvfp4": ["marlin"],
        "nvfp4-moe nvfp4": ["marlin_moe"],
        "mxfp4-moe mxfp4": ["matmul_ogs"],
    }, found


@pytest.mark.slow
def test_a_shape_is_tuned_first_and_then_runs_on_its_winner(site):
    site.configure(trials=2)
    shape = "linear m=3 n=32 k=128 dtype=fp16 quant=int4_g128"
    results = site.json(f"bench {shape} --tune")
    (row,), (winner,) = results["rows"], site.json("list")
    assert (results["tuning"]["shapes"], results["tuning"]["tuned"]) == (1, 1)
    assert (row["source"], row["config"], row["shape"]["m"]) == ("tuned", winner["config"], 3)


@pytest.mark.slow
def test_a_size_with_a_config_of_its_own_in_a_split_bucket_counts_as_tuned(site, tmp_path):
    site.configure(trials=1)
    shape, file = "linear m=3 n=32 k=128 dtype=fp16", tmp_path / "winners.json"
    site.run(f"tune {shape}")
    site.run("export", file)
    exported = json.loads(file.read_text())
    own = {"backend": "triton", "block_m": 16, "block_n": 16, "block_k": 16}
    exported["winners"][0]["overrides"] = [[3, 3, own]]
    file.write_text(json.dumps(exported))
    with Installation(tmp_path / "other") as other:
        other.run("import", file)
        (row,) = other.json(f"bench {shape}")["rows"]
    assert (row["source"], row["config"]) == ("tuned", own)


@pytest.mark.slow
def test_a_spent_budget_is_a_failure_that_leaves_earlier_results(site, tmp_path):
    saved = tmp_path / "bench.json"
    saved.write_text("earlier")
    line = site.refusal("bench --only linear --budget 0 --output", saved, status=1)
    assert "the budget ran out, after 0 of 3 cases" in line
    assert saved.read_text() == "earlier"


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        ("--only gemm", 2, "not 'gemm'"),
        ("--only moe linear m=1 n=8 k=8 dtype=fp16", 2, "does not go with a shape"),
        ("linear m=0 n=8 k=8 dtype=fp16", 2, "nothing to time"),
        ("--output /dev/null/bench.json", 2, "not a writable folder"),
        ("linear m=4096 n=4096 k=4096 dtype=fp16", 1, "too large for Triton's interpreter"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(site, words, status, cause):
    assert cause in site.refusal(f"bench {words}", status=status)


def test_the_suite_has_the_groups_of_the_docs():
    assert Counter(case.group for case in suite.full_suite()) == GROUP_SIZES
    assert Counter(case.group for case in suite.tiny_suite()) == dict.fromkeys(GROUP_SIZES, 1)


@pytest.mark.parametrize(
    ("only", "count"),
    [([], 83), (["all"], 163), (["moe"], 25), (["FP8_moe", "mla"], 16), (["int4"], 25)],
)
def test_only_takes_the_first_words_of_groups(only, count):
    assert len(suite.select(suite.full_suite(), only)) == count


@pytest.mark.parametrize(
    ("target", "quant", "m", "floor_us"),
    [
        ("sm_90:132", "int4_g128", 1, (2**24 / 2 + 2**24 / 128 * 2 + 4 * 4096) / 2e6),
        ("sm_90:132", "int4_g128", 4096, 2 * 2**36 / 500e6),
        ("sm_90:132", "fp8_block", 4096, 2 * 2**36 / 900e6),
        ("sm_80:108", "fp8_block", 4096, 2 * 2**36 / 500e6),
    ],
)
def test_floors_count_packed_bytes_and_the_fp8_rate(monkeypatch, target, quant, m, floor_us):
    case = suite.linear_case("a", m, 4096, 4096, quant=quant)
    replies = {
        "missing": {"peers": {}},
        "limits": {"tb_per_s": 2, "tflops": 500},
        "fp8_limit": {"fp8_tflops": 900},
        "check_device": {},
        "prepare": workloads.cost(case, [])._asdict(),
    }
    card = SimpleNamespace(
        is_alive=True,
        is_spent=False,
        call=lambda method, *_, **__: replies.get(method, {"failure": "no card"}),
    )
    monkeypatch.setattr("tuner.benchmark.runner.Worker", lambda *_, **__: card)
    runner = Runner(Device(0, Target.parse(target), "a card", "none"), [], chosen=False)
    runner.begin(60, [case])
    assert runner.measure(case).floor_us == pytest.approx(floor_us)


def test_attention_is_tuned_under_the_keys_that_its_calls_have():
    attention, target = registry.find("attention"), Target.parse("sm_90:132")
    for case in suite.select(suite.full_suite(), ["attention", "mla"]):
        inputs = workloads.input_sets(case, "meta")[0]
        operands = {n: operand_of(value) for n, value in inputs.items() if torch.is_tensor(value)}
        longest = inputs["max_seqlen_q"], inputs["max_seqlen_k"]
        options = attention.Options(*longest, None, inputs["causal"], inputs["window_size"])
        called = attention.shape(attention.fields_of(Call(operands, options._asdict())))
        assert case._replace(shape=called).key(target) == case.key(target)


def test_a_group_is_held_against_one_peer_and_against_the_fastest_of_each_case():
    def row(**peers):
        times = {name: {"time_us": us, "error": 0} for name, us in peers.items()}
        return Row("attention-decode", "a", "b", "attention", {}, time_us=10, peers=times)

    rows = [row(vllm_attention=5, vllm_fa3=20), row(vllm_fa3=9), row(vllm_attention=90)]
    cases, groups = tables(Results("H200", "sm_90:132", {}, rows=rows))
    assert [cells[cases.headers.index("Ratio")] for cells in cases.rows] == ["2.00", "0.90", "-"]
    mean = f"{geometric_mean([2, 0.9]):.2f}"
    fastest = f"{geometric_mean([0.5, 0.9, 9]):.2f}", "0.50"
    assert groups.rows == [("attention-decode", "FlashAttention-3", "2", mean, "0.90", *fastest)]
