"""`tuner bench` on the interpreter, beside stand-ins for the peers that need a GPU."""

import json
import os
import shutil
from collections import Counter
from pathlib import Path
from statistics import geometric_mean

import pytest
import torch

from tuner.benchmark import suite, workloads
from tuner.benchmark.results import Results, Row
from tuner.benchmark.tables import tables
from tuner.core import registry
from tuner.core.target import Target
from tuner.kernels.runtime.plan import Call
from tuner.kernels.runtime.tensors import operand_of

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
def test_every_group_is_timed_beside_its_peers(site, peers, tmp_path):
    saved = tmp_path / "new" / "bench.json"
    results = site.json(
        "bench --output", saved, VLLM_TUNED_CONFIG_FOLDER=str(tmp_path), TUNER_VLLM="kernels"
    )
    assert json.loads(saved.read_text()) == results
    assert (results["target"], results["absent"]) == ("cpu", {})
    expected = {
        "linear": ["blas"],
        "attention": ["vllm_fa3", "flash_attn", "vllm_attention"],
        "moe": ["vllm_moe"],
    }
    assert [row["group"] for row in results["rows"]] == list(suite.GROUPS)
    for row, group in zip(results["rows"], results["groups"], strict=True):
        assert list(row["peers"]) == expected[row["kernel"]], row["left_out"]
        assert (row["source"], row["backend"]) == ("default", "triton")
        assert 0 < row["error"] < 2e-3
        assert group["peer"] == expected[row["kernel"]][0]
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
def test_a_shape_is_tuned_first_and_then_runs_on_its_winner(site):
    site.configure(trials=2)
    shape = "linear m=3 n=32 k=32 dtype=fp16"
    results = site.json(f"bench {shape} --tune")
    (row,), (winner,) = results["rows"], site.json("list")
    assert (results["tuning"]["shapes"], results["tuning"]["tuned"]) == (1, 1)
    assert (row["source"], row["config"], row["shape"]["m"]) == ("tuned", winner["config"], 3)


@pytest.mark.slow
def test_a_spent_budget_is_a_failure_that_leaves_earlier_results(site, tmp_path):
    saved = tmp_path / "bench.json"
    saved.write_text("earlier")
    line = site.refusal("bench --only linear --budget 0 --output", saved, status=1)
    assert "the budget ran out, after 0 of 2 cases" in line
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
    sizes = Counter(case.group for case in suite.full_suite())
    assert [sizes[group] for group in suite.GROUPS] == [15, 5, 8, 6, 15, 10]


def test_attention_is_tuned_under_the_keys_that_its_calls_have():
    attention, target = registry.find("attention"), Target.parse("sm_90:132")
    for case in suite.select(suite.full_suite(), ["attention"]):
        inputs = workloads.input_sets(case, "meta")[0]
        operands = {n: operand_of(value) for n, value in inputs.items() if torch.is_tensor(value)}
        longest = inputs["max_seqlen_q"], inputs["max_seqlen_k"]
        options = attention.Options(*longest, None, inputs["causal"], inputs["window_size"])
        called = attention.shape(attention.fields_of(Call(operands, options._asdict())))
        assert case._replace(shape=called).key(target) == case.key(target)


def test_a_group_is_held_against_one_peer_even_where_another_is_faster():
    def row(**peers):
        times = {name: {"time_us": us, "error": 0} for name, us in peers.items()}
        return Row("attention-decode", "a", "b", "attention", {}, time_us=10, peers=times)

    rows = [row(vllm_attention=5, vllm_fa3=20), row(vllm_fa3=9), row(vllm_attention=90)]
    cases, groups = tables(Results("H200", "sm_90:132", {}, rows=rows))
    assert [cells[cases.headers.index("Ratio")] for cells in cases.rows] == ["2.00", "0.90", "-"]
    mean = f"{geometric_mean([2, 0.9]):.2f}"
    assert groups.rows == [("attention-decode", "FlashAttention-3", "2", mean, "0.90")]
