"""`tuner bench --model`: once on the real vLLM, and its failures on a vLLM that only fails."""

import json
import os
import signal
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from support.installation import ROOT, finish, is_alive, until

from tuner.benchmark.serving import compare, engine, traffic
from tuner.benchmark.serving.model import default_arguments, model_arguments
from tuner.benchmark.serving.weights import randomize
from tuner.core.errors import BadInput, TunerError
from tuner.core.home import Home
from tuner.core.target import Device, Target
from tuner.devices.activity import Activity
from tuner.report.comparison import Comparison

RELEASE = os.environ.get("TUNER_TEST_VLLM", "").split(os.pathsep)[0]
CONFIG = {
    "architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "vocab_size": 128,
    "hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 32, "num_experts": 2,
    "num_experts_per_tok": 2, "num_hidden_layers": 48, "num_attention_heads": 2,
    "num_key_value_heads": 1, "head_dim": 32, "max_position_embeddings": 64,
}  # fmt: skip
FAILING_VLLM = """
import json, os, subprocess, sys, time

def LLM(**options):
    print("ASKED", json.dumps({**os.environ, **options}))
    if options["fate"] == "full":
        print("ERROR [executor.py:1] torch.OutOfMemoryError: CUDA out of memory")
        raise RuntimeError("a rank failed")
    if options["fate"] == "crash":
        print("RuntimeError: an illegal memory access")
        os.abort()
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    print("INFO [start.py:1] tuner: tuning")
    time.sleep(600)
"""


@pytest.fixture
def model(tmp_path):
    (path := tmp_path / "tiny.json").write_text(json.dumps(CONFIG))
    return path


def with_path(site, *folders):
    return {"PYTHONPATH": os.pathsep.join([site.environment["PYTHONPATH"], *map(str, folders)])}


@pytest.fixture
def failing(site, tmp_path):
    (tmp_path / "vllm.py").write_text(FAILING_VLLM)
    return with_path(site, tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(not RELEASE, reason="TUNER_TEST_VLLM names no vLLM")
def test_two_real_engines_are_compared_and_the_report_shows_it(site, model, tmp_path):
    done = site.run(
        "bench --layers 1 --dtype fp32 --max-model-len 16 --max-num-seqs 2 --block-size 16 "
        "--max-num-batched-tokens 16 --markdown --engine-arg enforce_eager=true --engine-arg",
        'compilation_config={"mode": 0, "custom_ops": ["none"]}',
        "--model", model, "--output", tmp_path / "found.json",
        VLLM_CACHE_ROOT=str(tmp_path / "vllm"), TRITON_CACHE_DIR=str(tmp_path / "triton"),
        **with_path(site, ROOT / "tests" / "support" / "vllm_host", RELEASE),
    )  # fmt: skip
    found = json.loads((tmp_path / "found.json").read_text())
    assert "moe: 1 layers on tuner's kernel, 0 on vLLM's" in found["verdicts"]
    assert "tuner: attention: 1 layers on tuner's kernel" in done.stderr
    (stock_log,) = site.home.glob("comparisons/*/stock.log")
    assert "tuner: " not in stock_log.read_text()
    # Other kernels on the same weights: close, and not the same.
    assert 0 < found["agreement"]["worst_error"] < 1e-4
    assert found["agreement"]["same_top"] == found["agreement"]["rows"] == 4
    assert [each["requests"] for each in found["workloads"]] == [1, 1, 2, 4]
    batch = found["workloads"][2]
    for timing in (batch["stock"], batch["tuner"]):
        first, second = timing["round_seconds"]
        assert timing["tokens_per_s"] == pytest.approx(2 * 16 / second)
        assert timing["stall_ms"] == pytest.approx(1e3 * max(first - second, 0))
        assert 0 < timing["first_token_ms"] < 1e3 * second
        assert 0 < timing["per_token_ms"] < 1e3 * second
    times = [batch[engine]["per_token_ms"] for engine in ("stock", "tuner")]
    cells = [f"{figure:.2f}" for figure in (*times, times[0] / times[1])]
    assert f"| batch (2 × 14 + 2) | Per token, ms | {' | '.join(cells)} |" in done.stdout
    assert "tiny, cut to 1 layer, on random weights" in done.stdout

    damaged = stock_log.parent.with_name("99999999-later")
    damaged.mkdir()
    (damaged / "results.json").write_text(json.dumps(found | {"start_seconds": []}))
    page = site.run("report -").stdout
    assert "".join(f'<td class="number">{cell}</td>' for cell in cells) in page
    assert "without tuner" not in site.run("report - --target h200").stdout


@pytest.mark.slow
def test_a_failed_engine_is_explained(site, model, failing):
    def fail(fate, words="", **variables):
        command = f"bench --engine-arg fate={fate} {words} --model"
        last = site.run(command, model, status=1, **failing, **variables).stderr.splitlines()[-1]
        log = Path(last.rpartition("Its log is ")[2]).read_text()
        return last, json.loads(log.splitlines()[0].removeprefix("ASKED"))

    words = "--tune --tune-budget 2m --tp 2 --expert-parallel --draft-tokens 3 --kv-cache-dtype fp8"
    said, asked = fail("full", words, TUNER_VLLM="moe")
    assert "lacks room for two engines" in said
    assert (asked["TUNER_VLLM"], float(asked["TUNER_TUNE"])) == ("moe", 120)
    assert (asked["tensor_parallel_size"], asked["kv_cache_dtype"]) == (2, "fp8")
    assert asked["enable_expert_parallel"]
    assert asked["speculative_config"]["num_speculative_tokens"] == 3
    assert asked["VLLM_NO_USAGE_STATS"] == asked["HF_HUB_OFFLINE"] == "1"
    assert (asked["VLLM_USE_FLASHINFER_SAMPLER"], asked["VLLM_DEEP_GEMM_WARMUP"]) == ("0", "skip")
    said, asked = fail("crash", "--for vllm", TUNER_TUNE="7", VLLM_DEEP_GEMM_WARMUP="full")
    assert asked["VLLM_DEEP_GEMM_WARMUP"] == "full"
    assert "the tuner engine crashed as it started" in said
    assert "an illegal memory access" in said
    assert (asked["TUNER_VLLM"], float(asked["TUNER_TUNE"])) == ("configs", 7)
    assert not list(site.home.glob("comparisons/*/results.json"))


@pytest.mark.slow
def test_ctrl_c_leaves_no_process(site, model, failing):
    words = ("-m", "tuner", "bench", "--model", model, "--engine-arg", "fate=slow")
    command = site.spawn(*words, **failing)
    for _ in ("stock", "tuner"):  # which start together
        assert "tuner: tuning\n" in iter(command.stderr.readline, "")
    started = psutil.Process(command.pid).children(recursive=True)
    try:
        assert len(started) == 4
        command.send_signal(signal.SIGINT)
        assert "interrupted" in finish(command, 1).stderr
        until(lambda: not any(map(is_alive, started)))
    finally:
        for process in started:
            with suppress(psutil.NoSuchProcess):
                process.kill()


@pytest.mark.slow
def test_bad_input_starts_no_engine(site, model):
    assert "--layers goes with --model" in site.refusal("bench --layers 2")
    assert "--only does not go with" in site.refusal("bench --only moe --model", model)
    assert "NAME=VALUE" in site.refusal("bench --engine-arg eager --model", model)
    assert not (site.home / "comparisons").exists()


@pytest.mark.slow
def test_without_vllm_it_says_so(site, model):
    code = f"""
        import sys
        from tuner.cli import main
        sys.modules["vllm"], sys.argv[1:] = None, ["bench", "--model", {str(model)!r}]
        try:
            main()
        except SystemExit as end:
            assert end.code == 1
    """
    assert "vLLM is not installed" in site.python(code).stderr


def test_which_weights_a_model_gets(tmp_path):
    def arguments(layers=None, random=False):
        return model_arguments(str(tmp_path), layers, random, Home(tmp_path / "home"))

    text = CONFIG | {"num_hidden_layers": 3, "layer_types": ["a", "b", "c"]}
    (tmp_path / "config.json").write_text(json.dumps({"text_config": text}))
    assert arguments()["load_format"] == "dummy"
    (tmp_path / "model.safetensors").touch()
    assert arguments() == {"model": str(tmp_path), "skip_tokenizer_init": True}
    assert arguments(random=True)["load_format"] == arguments(2)["load_format"] == "dummy"
    cut = json.loads(Path(arguments(2)["model"], "config.json").read_text())["text_config"]
    assert (cut["num_hidden_layers"], cut["layer_types"]) == (2, ["a", "b"])
    with pytest.raises(BadInput, match="from 1 to the model's 3"):
        arguments(4)


def test_limits_are_cut_to_what_the_workloads_need(model):
    limits = {"max_num_seqs": 128, "max_num_batched_tokens": 8192}
    assert default_arguments(str(model), {}) == limits
    assert default_arguments(str(model), {"max_num_batched_tokens": 16})["max_num_seqs"] == 16
    model.write_text(json.dumps(CONFIG | {"max_position_embeddings": 2**18}))
    assert default_arguments(str(model), {}) == limits | {"max_model_len": 32768}


def test_a_start_without_room_is_tried_again_and_each_workload_is_saved(tmp_path, monkeypatch):
    class Engine:
        def __init__(self, name, *_):
            self.name = name
            alive.append(self)

        def close(self):
            alive.remove(self)

        def call(self, method, doing, grace=0, options=None, requests=None):
            if method == "start" and "kv_cache_memory_bytes" in options:
                raise engine.NoRoom
            if method == "start":
                assert len(alive) == 2
                return {"seconds": 1, "limits": (64, 2, 64, 100)}
            if "batch" in doing:
                raise TunerError("crashed")
            return {"seconds": 1, "first_token_ms": 1, "per_token_ms": 1}

    def save():
        saved.append(result.to_json())

    alive, saved = [], []
    monkeypatch.setattr(compare, "Engine", Engine)
    result = Comparison("tiny", None, True, {}, "kernels", 0, "H200", "sm_90:132", {})
    card = Device(0, Target.parse(result.target), "H200", "none")
    attempts = [{"kv_cache_memory_bytes": 1}, {}]
    with pytest.raises(TunerError, match="crashed"):
        compare.compare(result, attempts, card, Home(tmp_path), tmp_path, print, save)
    assert [len(each["workloads"]) for each in saved] == [1, 2]
    assert "the run did not reach its end" in saved[-1]["problems"]
    assert not alive


def test_two_engines_share_the_memory_that_is_free(monkeypatch):
    cards = [Device(0, Target.parse("sm_90:132"), "H200", "none")]
    monkeypatch.setattr(compare.Monitor, "read", lambda _: Activity(0, 40, 100))
    fixed, measured = compare.placements(cards, {})
    assert fixed["kv_cache_memory_bytes"] == 6
    assert measured == {"gpu_memory_utilization": pytest.approx(0.18)}
    assert compare.placements(cards, {"gpu_memory_utilization": 0.3}) == [measured]
    with pytest.raises(BadInput, match="--tp 2 needs as many GPUs"):
        compare.placements(cards, {"tensor_parallel_size": 2})


@pytest.mark.parametrize("limits", [(8, 1, 1, 16), (512, 3, 64, 999), (40960, 1024, 8192, 10**5)])
def test_requests_fit_the_limits_and_no_round_repeats_a_prompt(limits):
    limits = traffic.Limits(*limits)
    for workload in traffic.WORKLOADS:
        for one, other in zip(*(workload.requests(limits, n) for n in (0, 1)), strict=True):
            assert one.new_tokens == other.new_tokens >= 2
            assert 0 < len(one.prompt) == len(other.prompt) <= limits.max_model_len - one.new_tokens
            assert one.prompt != other.prompt or len(one.prompt) < 4
    lengths = [len(each.prompt) for each in traffic.probes(limits)]
    assert lengths == sorted(lengths)
    assert 0 < sum(lengths) <= limits.max_num_batched_tokens


def test_random_weights_keep_the_scale_of_their_inputs():
    weights = {
        "a.weight": torch.zeros(64, 256),
        "b.weight": torch.zeros(128, 256, dtype=torch.float8_e4m3fn),
        "b.weight_scale_inv": torch.zeros(1, 2),
        "b.input_scale": torch.zeros(()),
        "c.qweight": torch.zeros(32, 64, dtype=torch.int32),
        "c.g_idx": torch.zeros(256, dtype=torch.int32),
    }
    randomize(weights)
    scaled = weights["b.weight"].float() * weights["b.weight_scale_inv"].repeat_interleave(128, 1)
    for weight in (weights["a.weight"], scaled):
        assert 0.7 < (torch.randn(32, 256) @ weight.T).std() < 1.4
    assert weights["b.input_scale"] == 1
    assert len((weights["c.qweight"] >> 28).unique()) == 16
    assert not weights["c.g_idx"].any()


def test_agreement_is_by_row_and_ignores_masked_tokens():
    expected = np.array([[3, 4, -np.inf], [4, 3, -np.inf]], np.float32)
    found = compare.agreement(np.array([[3, 4, -np.inf], [4, 5, -np.inf]], np.float32), expected)
    assert (found.rows, found.same_top) == (2, 1)
    assert (found.median_error, found.worst_error) == pytest.approx((0.2, 0.4))
