"""Tuning and compiling a workload while its server starts."""

import json
import os

import psutil
import pytest
from support.amdgcn.hip import build_library
from support.installation import ROOT, Installation, finish, is_alive, until

LAYERS = """
from tuner.integrations.engines.served import Served, call_of
from tuner.integrations.engines.workload import Layer, Workload
from tuner.kernels.attention.tunable import TUNABLE as ATTENTION
from tuner.kernels.gemm.tunable import TUNABLE as LINEAR
from tuner.kernels.moe.tunable import TUNABLE as MOE
from tuner.kernels.runtime.plan import Operand
from tuner.models.serving import Batch, Serving, keyed_lengths

dense = Operand.dense

def limits(seqs, tokens, context):
    return Serving(1, False, context, seqs, tokens, 16, 0, "bf16", "auto", False)

def linear(n, k):
    def calls_at(rows):
        return [call_of(LINEAR, x=dense("bf16", rows, k), w=dense("bf16", n, k))]
    return Served("linear", LINEAR, calls_at)
"""


@pytest.mark.slow
def test_a_workload_has_the_binaries_of_any_step(site, tmp_path):
    """And `tuner compile` asks for all those of attention."""
    model = {
        "model_type": "llama", "hidden_size": 4096, "intermediate_size": 64, "vocab_size": 64,
        "num_hidden_layers": 1, "num_attention_heads": 32, "num_key_value_heads": 4,
    }  # fmt: skip
    (tmp_path / "config.json").write_text(json.dumps(model))
    code = """
import os, random
from concurrent.futures import Future
from types import SimpleNamespace
from tuner import Target, client
from tuner.core import registry
from tuner.core.fields import next_power_of_two
from tuner.diagnosis.fit import compile_steps
from tuner.kernels.attention import backend_rules
from tuner.kernels.runtime.binaries import specializations
from tuner.kernels.runtime.plan import Call
from tuner.models import plan_model

def experts(rows):
    return [call_of(
        MOE, x=dense("bf16", rows, 2048), w1=dense("bf16", 64, 2816, 2048),
        w2=dense("bf16", 64, 2048, 1408), topk_weights=dense("fp32", rows, 6),
        topk_ids=dense("i32", rows, 6),
    )]

def attention(batch):
    cache = dense("bf16", 9, 32, 4, 128)._replace(shape=(9, 16, 4, 128))
    return [call_of(
        ATTENTION, q=dense("bf16", batch.q_tokens, 32, 128), k=cache, v=cache,
        cu_seqlens_q=dense("i32", batch.seqs + 1), seqused_k=dense("i32", batch.seqs),
        block_table=dense("i32", batch.seqs, 1250), max_seqlen_q=batch.q_len,
        max_seqlen_k=batch.kv_len, causal=True,
    )]

def binaries(tunable, call, target):
    shape, call = tunable.shape_of(call), tunable.with_outputs(call)
    site = client.current().site(tunable, shape, target)
    config = site.choice(tunable.split_field_value(shape)).config
    if config.backend != "triton":
        return {site.key}
    launches = specializations(tunable.plan(call, config, target), call, target)
    return {site.key, *(each.signature for each in launches)}

def steps(rng):
    def up_to(most):
        return round(most ** rng.random())
    while True:
        longest = up_to(6000)
        others = rng.choice([lambda: 1, lambda: longest, lambda: up_to(longest)])
        queries = [longest, *(others() for _ in range(up_to(100) - 1))]
        if (tokens := sum(queries)) <= 6000:
            keys = min(longest + up_to(20000) - 1, 20000)
            q_len, keys = keyed_lengths(len(queries), tokens, longest, keys, 20000)
            padded = tokens + rng.choice([0, -tokens % 16])
            yield Batch(len(queries), q_len, next_power_of_two(keys), padded)

served = [Served("moe", MOE, experts), Served("attention", ATTENTION, attention)]
served.append(linear(6144, 4096))
for target in map(Target.parse, ("sm_90:132", "gfx942:304")):
    workload = Workload([Layer(each, limits(100, 6000, 20000)) for each in served * 2], target)
    known = {each for call in workload.calls() for each in binaries(*call, target)}
    keys = [each.key for each in workload.wanted()]
    for key, _, told in workload.wanted():  # what is tuned is what is served
        tunable, call = registry.of(key), Call.from_json(told)
        tuned = Call.from_json(tunable.call_like(told, tunable.shape_of(call), target))
        assert binaries(tunable, tuned, target) == binaries(tunable, call, target), key
    assert keys[0].kernel == "moe" and keys[-1].kernel == "attention"
    for batch, _ in zip(steps(random.Random(0)), range(500)):
        for each in served:
            (call,) = each.calls_at(batch if each.part == "attention" else batch.q_tokens)
            needed = binaries(each.tunable, call, target)
            assert needed <= known and needed & set(keys), (target, each.part, batch)

head = Layer(linear(50000, 4096), limits(4, 16, 64), usual_rows=4)
wanted = Workload([head, Layer(linear(64, 64), limits(4, 16, 64))], target).wanted()
assert [(each.key.bucket["n"], each.key.bucket["m"]) for each in wanted[-2:]] == [
    (50000, 16), (50000, 8)
]

asked = set()
def submit(key, config, call):
    call = ATTENTION.with_outputs(Call.from_json(call))
    launches = specializations(ATTENTION.plan(call, config, target), call, target)
    asked.update(each.signature for each in launches)
    (done := Future()).set_result(None)
    return done

backend_rules.is_installed = lambda backend: True
plan = plan_model(
    os.environ["MODEL"], max_num_seqs=100, max_num_batched_tokens=6000, max_model_len=20000
)
compile_steps(plan.attention_steps(), target, SimpleNamespace(submit=submit))
for call in workload.calls():
    assert call[0] is not ATTENTION or binaries(*call, target) - asked <= set(keys), call
"""
    site.python(LAYERS + code, TRITON_INTERPRET="0", MODEL=str(tmp_path))


@pytest.mark.slow
def test_nothing_compiles_once_a_server_is_ready(tmp_path):
    """On an emulated card. Triton's cache is moved in between, as Inductor moves it."""
    card = """
import json, os, time, torch, triton, tuner
from support.amdgcn import card
card.install(target := tuner.Target("gfx942", 8))
"""
    code = """
from tuner import kernels
from tuner.integrations.engines.preparation import Compilation
from tuner.kernels.runtime import binaries, binding

fetched, log = [], []
triton.knobs.compilation.listener = lambda cache_hit, **_: fetched.append(cache_hit)
binaries.keep_in(os.environ["TRITON_CACHE_DIR"])
os.environ["TRITON_CACHE_DIR"] += "-of-inductor"
workload = Workload([Layer(linear(64, 64), limits(2, 20, 64))], target)
compilation = Compilation(torch.device("cpu"), log.append)
if not os.path.exists(os.path.join(binaries.binary_folder(), "tuner-ready")):
    late = Compilation(torch.device("cpu"), lambda line: None)
    late.finish(workload.calls(), deadline=time.monotonic() + 0.001)
    assert not fetched
compilation.start(workload.calls())
binding.set_stand_ins(compilation.finish(workload.calls()))
assert fetched and all(fetched)
fetched.clear()
w = torch.randn(64, 64).bfloat16()
for rows in (1, 7, 17, 20, 130):  # the last is beyond the limits, and has a config of its own
    x = torch.randn(rows, 64).bfloat16()
    expected = x.float() @ w.float().T
    assert (kernels.linear(x, w) - expected).norm() < 5e-3 * expected.norm()
assert not fetched
*_, last = LINEAR.operator.bindings.values()
assert last.config != last.choice.config
print(json.dumps(log))
"""
    variables = {
        "TRITON_INTERPRET": "0",
        "TRITON_LIBHIP_PATH": str(build_library()),
        "TRITON_CACHE_DIR": str(tmp_path / "triton"),
        "PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), str(ROOT)]),
        "TUNER_BACKENDS": "triton",  # or the calls would run on BLAS
    }
    site = Installation(tmp_path / "home", **variables)
    (first,), (second,) = (json.loads(site.python(card + LAYERS + code).stdout) for _ in range(2))
    assert ", 0 were compiled" in second and ", 0 were compiled" not in first


TUNING = """
import sys, time, torch
from toy_tunable import TOY
from tuner.core.key import Key
from tuner.core.target import CPU
from tuner.integrations.engines import preparation
from tuner.integrations.engines.workload import Wanted

shapes = [{"m": 1, "n": 1}, {"m": 1, "n": 2, "trouble": "hang"}]
wanted = [Wanted(Key.of(TOY, TOY.shape(each), CPU)) for each in shapes]
for seconds in map(float, sys.argv[1:]):
    limit = preparation.Limit(seconds, time.monotonic() + seconds)
    preparation.tune(wanted, torch.device("cpu"), limit, 1, print)
"""


FRONT_END = """
import os, subprocess, sys
os.environ["TUNER_SERVER_PID"] = str(os.getpid())
subprocess.run([sys.executable, "-c", *sys.argv[1:]])
"""


@pytest.mark.slow
@pytest.mark.parametrize("killed", ["rank", "front end"])
def test_a_killed_start_leaves_no_worker_and_a_spent_budget_is_not_spent_again(site, killed):
    site.configure(trial_seconds=3600, job_seconds=3600)
    server = site.spawn("-c", FRONT_END, TUNING, 36000)
    until(lambda: (site.home / "tuner.db").exists() and site.json("list"))
    trials = site.sql("SELECT * FROM trials")
    (rank,) = psutil.Process(server.pid).children()
    children = rank.children(recursive=True)
    assert len(children) >= 2
    (rank if killed == "rank" else server).kill()
    until(lambda: not any(map(is_alive, children)))
    assert set(site.sql("SELECT * FROM trials")) >= set(trials) != set()
    finish(server, None)
    if killed == "front end":
        return

    log, _ = site.spawn("-c", TUNING, 1, 1, 2).communicate()
    begun = "tuning 1 shapes for at most 1s; 1 tuned before"
    ended = "1 of 2 shapes are tuned; a longer time goes on with the rest"
    assert log.splitlines() == [begun, ended, ended, begun, ended]


@pytest.mark.slow
def test_no_longer_time_is_advised_for_searches_that_broke_down_or_failed(site):
    code = TUNING.replace('"hang"}', '"search"}, {"m": 1, "n": 3, "trouble": "always_wrong"}')
    log = finish(site.spawn("-c", code, 3600, 3600)).stdout
    *_, first, second = log.splitlines()
    assert "longer time" not in log
    assert first.startswith(
        "2 of 3 shapes are tuned; 2 searches failed, which more time does not mend "
        "(toy m=1 n=2 trouble=search: the search broke down: KeyError"
    )
    assert second == "2 of 3 shapes are tuned; more time does not mend what is left"
