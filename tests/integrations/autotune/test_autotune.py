"""Autotuned kernels in an application, and their replay on the workers' own code, in one process.

This file touches Triton's internals, so test_versions.py runs it on the other Triton too.
"""

import inspect
import json
import os
import runpy
import threading
from collections import namedtuple

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import tuner
from tuner.client import selector, session
from tuner.compat import autotuner as compat
from tuner.core import registry
from tuner.core.home import Home
from tuner.core.key import source_digest
from tuner.core.miss import Miss, recording_folder
from tuner.core.trial import Winner
from tuner.db import Store
from tuner.integrations.autotune import recordings
from tuner.worker.harness import Harness
from tuner.worker.verify import Wrong

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
FACTOR = tl.constexpr(3.0)
Span = namedtuple("Span", "start step")


@triton.jit
def scaled(values):
    return values * FACTOR


@triton.jit
def gather_add(x, index, out, n, BLOCK: tl.constexpr, FAULT: tl.constexpr = 0):
    tl.static_assert(FAULT != 1)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = scaled(tl.load(x + tl.load(index + at, at < n, 0)))
    if FAULT == 2:
        values *= 1.02
    tl.store(out + at, values + tl.load(out + at, at < n), at < n - (FAULT == 3))


@triton.jit
def total(x, out, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at) if EVEN else tl.load(x + at, at < n, 0)
    tl.atomic_add(out, tl.sum(tl.log(values + (at >= n))))


@triton.jit
def copy_tiles(source, target, span, apply: tl.constexpr, dtype: tl.constexpr, ROWS: tl.constexpr):
    row = span.start + tl.program_id(0) * ROWS * span.step
    target.store([row, 0], apply(source.load([row, 0])).to(dtype))


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNER_HOME", str(tmp_path))
    monkeypatch.setattr(session, "_POINTER_SECONDS", 0)
    monkeypatch.setattr(selector, "RECHECK_SECONDS", 0)
    return Home(tmp_path)


def configs(*faults):
    return [triton.Config({"BLOCK": 16 << n, "FAULT": fault}) for n, fault in enumerate(faults)]


def grid(meta):
    return (triton.cdiv(meta["n"], meta["BLOCK"]),)


def call(kernel, n=40, index=None):
    """Launches it once, checks the result, and returns the block size that it ran on."""
    x, out = torch.randn(2, n, device=DEVICE)
    index = torch.randperm(n, device=DEVICE) if index is None else index
    wanted = out + 3 * x[index[:n]]
    kernel[grid](x, index, out, n)
    torch.testing.assert_close(out, wanted)
    return kernel.best_config.kwargs["BLOCK"]


def keys(home):
    return sorted({Miss.decode(path.read_bytes()).key for path in home.spool.glob("*.json")})


def replay(home):
    """The bench for the one miss, and its configs by block size."""
    (key,) = keys(home)
    tunable = registry.of(key)
    assert source_digest(tunable) == key.source
    starts = tunable.space(key.bucket, None).starts
    by_size = {config.get("BLOCK", config.get("ROWS")): config for config in starts}
    return Harness(tunable, key.bucket, DEVICE), by_size


def publish(home, key, **choice):
    stored = tuner.Config(triton.Config({"FAULT": 0, **choice}).all_kwargs())
    with Store(home) as store:
        with store.database.write() as connection:
            store.results.put(connection, [(Winner(key, stored, 1.0, 2.0, 0.0, ""), ["n"])])
        store.publisher.publish()


def test_a_miss_runs_once_on_the_first_config_that_launches(home):
    benchmarks = []
    decorate = tuner.autotune(
        configs(1, 0, 0), ["n"], reset_to_zero=["out"], do_bench=benchmarks.append
    )
    assert call(decorate(gather_add)) == 32
    assert not benchmarks
    (key,) = keys(home)
    assert key.kernel.endswith("test_autotune:gather_add")
    assert key.bucket == {"n": 40, "dtypes": "fp32,i64,fp32"}


def test_if_no_config_launches_the_error_is_tritons():
    with pytest.raises(triton.TritonError):
        call(tuner.autotune(configs(1, 1), ["n"])(gather_add))


def test_a_new_key_takes_its_winner_or_the_nearest_if_pruning_allows_it(home):
    def prune(candidates, named, **_):
        return [config for config in candidates if config.kwargs["BLOCK"] <= 2 * named["n"]]

    decorate = tuner.autotune(configs(0, 0, 0), ["n"], {"early_config_prune": prune})
    assert call(decorate(gather_add)) == 16
    publish(home, *keys(home), BLOCK=64)
    kernel = decorate(gather_add)
    assert [call(kernel, n) for n in (40, 50, 20)] == [64, 64, 16]
    assert [key.bucket["n"] for key in keys(home)] == [20, 40, 50]


@pytest.mark.skipif(DEVICE != "cpu", reason="on a GPU the move waits for a daemon's compiler")
def test_a_running_kernel_moves_to_its_winner_and_that_ones_hook(home):
    hooked, candidates = [], configs(0, 0)
    candidates[1].pre_hook = lambda named: hooked.append((named["n"], named["BLOCK"]))
    kernel = tuner.autotune(candidates, ["n"])(gather_add)
    assert call(kernel) == 16
    publish(home, *keys(home), BLOCK=32, pre_hook=1)
    assert call(kernel) == 32
    assert hooked == [(40, 32)]


def test_counts_are_bucketed_by_choice_or_from_the_environment(home, monkeypatch):
    kernel = tuner.autotune(configs(0, 0), [], buckets=["n"])(gather_add)
    for n in (33, 40, 64, 65):
        call(kernel, n)
    monkeypatch.setenv("TUNER_BUCKETS", "other:*=x, *:gather_*=n")
    call(tuner.autotune(configs(0, 0), ["n"])(gather_add), 9)
    assert sorted(key.bucket["n"] for key in keys(home)) == [16, 64, 128]
    with pytest.raises(tuner.BadInput, match="'tokens', which the kernel does not take"):
        tuner.autotune(configs(0, 0), [], buckets=["tokens"])(gather_add)


def test_a_config_that_a_subclass_has_put_in_tritons_table_is_kept(home):
    kernel = tuner.autotune(configs(0, 0), ["n"])(gather_add)
    kernel.cache[40, "torch.float32", "torch.int64", "torch.float32"] = configs(0, 0, 0)[2]
    assert (call(kernel), call(kernel, 20)) == (64, 16)


@pytest.mark.skipif(DEVICE != "cpu", reason="on a GPU the move waits for a daemon's compiler")
def test_tritons_cache_shows_what_runs_and_does_not_pin_it(home):
    candidates, key = configs(1, 0, 0), (40, "torch.float32", "torch.int64", "torch.float32")
    kernel = tuner.autotune(candidates, ["n"])(gather_add)
    assert (call(kernel), kernel.cache) == (32, {key: candidates[1]})
    publish(home, *keys(home), BLOCK=64)
    assert (call(kernel), kernel.cache) == (64, {key: candidates[2]})
    kernel.cache = {}
    assert (call(kernel), kernel.cache) == (64, {key: candidates[2]})
    kernel.cache[key] = triton.Config({"BLOCK": 128})  # as a library that loads its saved results
    assert call(kernel) == 128


@pytest.mark.parametrize(
    ("pruning", "error"),
    [
        ({"early_config_prune": lambda *_, **__: []}, triton.TritonError),
        ({"early_config_prune": lambda *_, **__: iter(())}, ValueError),
        ({"perf_model": lambda **_: 1.0, "top_k": 0}, ValueError),
    ],
)
def test_with_every_config_pruned_nothing_is_launched(pruning, error):
    kernel = tuner.autotune(configs(0, 0), ["n"], pruning)(gather_add)
    for _ in range(2):
        with pytest.raises(error, match="after pruning"):
            call(kernel)
    assert not hasattr(kernel, "best_config")


@pytest.mark.skipif(DEVICE != "cpu", reason="on a GPU the move waits for a daemon's compiler")
def test_a_buckets_winner_is_not_launched_for_a_size_that_prunes_it(home):
    def prune(candidates, named, **_):
        yield from (config for config in candidates if config.kwargs["BLOCK"] <= named["n"])

    kernel = tuner.autotune(configs(0, 0, 0), [], {"early_config_prune": prune}, buckets=["n"])(
        gather_add
    )
    call(kernel, 64)
    publish(home, *keys(home), BLOCK=64)
    assert [call(kernel, n) for n in (64, 40, 40, 64)] == [64, 16, 16, 64]


def test_an_unknown_triton_keeps_its_own_autotuner(home, monkeypatch):
    monkeypatch.setattr("tuner.compat.triton.IS_KNOWN", False)
    times = iter([[2.0], [1.0]])
    decorate = tuner.autotune(configs(0, 0), ["n"], do_bench=lambda *_, **__: next(times))
    assert call(decorate(gather_add)) == 32
    assert not list(home.root.iterdir())


def test_a_declaration_under_an_earlier_digest_still_names_its_kernel(home):
    call(tuner.autotune(configs(0, 0), ["n"])(gather_add))
    (key,), (file,) = keys(home), home.root.glob("autotuned/*/*.json")
    file.rename(file.with_stem("earlier"))
    assert source_digest(registry.find(key.kernel)) == key.source


def test_nothing_is_recorded_during_graph_capture_or_with_tuner_off(home, monkeypatch):
    kernel = tuner.autotune(configs(0, 0), ["n"])(gather_add)
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        patch.setattr("tuner.compat.torch.is_capturing", lambda: True)
        call(kernel)
    with monkeypatch.context() as patch:
        patch.setenv("TUNER_MODE", "off")
        call(kernel, 20)
    assert not list(home.root.iterdir())
    call(kernel)
    assert len(keys(home)) == 1


def test_threads_prune_with_their_own_arguments(home):
    seen = []

    def prune(candidates, named, **given):
        threading.Event().wait(0.01)
        seen.append(kernel.nargs["x"] == given["n"])
        return candidates

    kernel = tuner.autotune(configs(0, 0), ["n"], {"early_config_prune": prune})(gather_add)
    threads = [
        threading.Thread(target=compat.prune, args=(kernel, (n,), {"n": n})) for n in range(4)
    ]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert seen == [True] * 4


def test_a_home_that_cannot_be_written_costs_a_warning(home, monkeypatch, caplog):
    (home.root / "file").touch()
    monkeypatch.setenv("TUNER_HOME", str(home.root / "file"))
    monkeypatch.setattr(tuner.client.log, "_warned", set())
    kernel = tuner.autotune(configs(0, 0), ["n"])(gather_add)
    assert [call(kernel, n) for n in (20, 30)] == [16, 16]
    assert len(caplog.records) == 1


def test_a_recording_is_private_and_holds_integers_but_no_floats(home):
    memory = torch.full((200,), 1234.5, device=DEVICE)
    index = torch.arange(100, 140, device=DEVICE)
    kernel = tuner.autotune(configs(0, 0), ["n"])(gather_add)
    kernel[grid](memory, index, memory.view(torch.int32)[150:], 40)
    folder = recording_folder(home, *keys(home))
    assert folder.stat().st_mode & 0o077 == 0
    assert (folder / "integers.bin").read_bytes() == np.arange(100, 140).tobytes()
    assert "1234.5" not in (folder / "call.json").read_text()
    first, _, last = json.loads((folder / "call.json").read_text())["tensors"]
    assert (last["storage"], last["offset"]) == (first["storage"], 150)


@pytest.mark.parametrize(
    ("faults", "right"),
    [((0, 2, 0, 3), {16, 64}), ((2, 0, 0), {32, 64}), ((0, 2), {16}), ((3, 1, 0, 0), {64, 128})],
)
def test_the_configs_that_agree_are_the_right_ones(home, faults, right):
    kernel = tuner.autotune(configs(*faults), ["n"])(gather_add)
    x, out = torch.randn(2, 40, device=DEVICE)
    kernel[grid](x, torch.randperm(40, device=DEVICE), out, 40)
    bench, candidates = replay(home)
    for block, config in candidates.items():
        if block in right:
            assert bench.check(config) < 1e-6
            assert bench.time(config) > 0
        else:
            with pytest.raises(triton.TritonError if config["FAULT"] == 1 else Wrong):
                bench.check(config)


def test_an_interrupted_vote_does_not_hand_the_election_to_a_lone_config(home):
    call(tuner.autotune(configs(0, 2), ["n"])(gather_add))
    (recording_folder(home, *keys(home)) / "voting-0").touch()
    with pytest.raises(tuner.TunerError, match="no two of the others agree"):
        replay(home)
    bench, candidates = replay(home)
    assert bench.check(candidates[16]) == 0


@pytest.mark.filterwarnings("ignore:invalid value encountered in log")
def test_a_replay_has_heuristics_hooks_and_data_that_suits_the_kernel(home):
    candidates = [
        triton.Config({"BLOCK": block}, pre_hook=lambda named: named["out"].zero_())
        for block in (16, 32, 64)
    ]
    heuristics = triton.heuristics({"EVEN": lambda named: named["n"] % named["BLOCK"] == 0})
    x, out = torch.rand(48, device=DEVICE) + 1, torch.ones(1, device=DEVICE)
    tuner.autotune(candidates, ["n"])(heuristics(total))[grid](x, out, 48)
    torch.testing.assert_close(out[0], x.log().sum())
    bench, candidates = replay(home)
    assert max(map(bench.check, candidates.values())) < 1e-5
    tunable = registry.of(*keys(home))
    inputs = tunable.inputs({}, DEVICE)
    storages = tunable.run(inputs, candidates[32]).storages
    replayed, summed = (each.view(torch.float32) for each in storages)
    torch.testing.assert_close(summed[0], replayed.log().sum())


def size_blocks(named):
    named["source"].block_shape = named["target"].block_shape = [named["ROWS"], 16]


def test_descriptors_tuples_dtypes_and_functions_are_replayed(home):
    x, out = torch.randn(2, 16, 16, device=DEVICE)
    candidates = [triton.Config({"ROWS": rows}, pre_hook=size_blocks) for rows in (4, 8)]
    source, target = (TensorDescriptor.from_tensor(each, [1, 16]) for each in (x, out))
    kernel = tuner.autotune(candidates, ["dtype"])(copy_tiles)
    kernel[lambda meta: (16 // meta["ROWS"],)](source, target, Span(0, 1), scaled, tl.float32)
    torch.testing.assert_close(out, 3 * x)
    bench, candidates = replay(home)
    assert [bench.check(config) for config in candidates.values()] == [0, 0]


def test_a_call_that_cannot_be_replayed_still_runs_and_leaves_the_reason(home, monkeypatch):
    lock, candidates = threading.Lock(), configs(0, 0)
    for config in candidates:
        config.pre_hook = lambda _: lock.locked()
    call(tuner.autotune(candidates, ["n"])(gather_add), 10)
    kernel = tuner.autotune(configs(0, 0), ["n"])(gather_add)
    call(kernel, 11, torch.zeros(2**21 + 1, dtype=torch.int64, device=DEVICE))
    x = torch.zeros(12, device=DEVICE)
    kernel[(0,)](x, torch.tensor([x.data_ptr() | 2**41], device=DEVICE), x, 12)
    reasons = ("pre_hook: a lock cannot be recorded", "more than 16 MiB", "memory addresses")
    for key, reason in zip(keys(home), reasons, strict=True):
        with pytest.raises(tuner.TunerError, match=reason):
            registry.of(key).cost(key.bucket)
        assert not (recording_folder(home, key) / "integers.bin").read_bytes()


def test_a_kernel_that_writes_nothing_gets_no_winner(home):
    x = torch.zeros(8, device=DEVICE)
    tuner.autotune(configs(0, 0), ["n"])(gather_add)[(1,)](x, x.long(), x, 0)
    with pytest.raises(tuner.TunerError, match="writes nothing"):
        replay(home)


def test_recording_stops_when_the_folder_is_full(home, monkeypatch):
    monkeypatch.setattr(recordings, "_MAX_RECORDINGS", 2)
    kernel = tuner.autotune(configs(0, 0), ["n"])(gather_add)
    for n in range(3, 7):
        call(kernel, n)
    assert len(list((home.root / "recordings").iterdir())) == len(keys(home)) == 2


@pytest.mark.parametrize("content", ["", "[]", '{"format": 2}', '{"format": 1, "code": 3}'])
def test_a_damaged_or_later_recording_is_refused_and_then_replaced(home, content):
    decorate = tuner.autotune(configs(0, 0), ["n"])
    call(decorate(gather_add))
    (key,) = keys(home)
    (recording_folder(home, key) / "call.json").write_text(content)
    with pytest.raises(tuner.TunerError, match=r"unreadable|format|damaged"):
        registry.of(key).cost(key.bucket)
    call(decorate(gather_add))
    assert registry.of(key).cost(key.bucket).bytes == 640


def test_moving_a_kernel_keeps_its_key_and_editing_its_helper_does_not(home, tmp_path_factory):
    file = tmp_path_factory.mktemp("library") / "library.py"
    parts = ["import triton, triton.language as tl", "FACTOR = tl.constexpr(3.0)"]
    text = "\n".join([*parts, *(inspect.getsource(each.fn) for each in (scaled, gather_add))])

    def launch(source):
        file.write_text(source)
        call(tuner.autotune(configs(0, 0), ["n"])(runpy.run_path(str(file))["gather_add"]))
        return keys(home)

    (key,) = launch(text)
    assert launch("# moved\n\n" + text) == [key]
    assert registry.of(key).cost(key.bucket).bytes
    assert len(launch(text.replace("values * FACTOR", "FACTOR * values"))) == 2
    with pytest.raises(tuner.TunerError, match=r"scaled in .* is not what the application ran"):
        registry.of(key).cost(key.bucket)


def test_a_name_alone_imports_nothing(home):
    call(tuner.autotune(configs(0, 0), ["n"])(gather_add))
    (key,) = keys(home)
    for foreign in (key._replace(kernel="this:s"), key._replace(source="../x")):
        with pytest.raises(tuner.TunerError, match="no application on this node"):
            registry.of(foreign)


def test_a_large_space_is_searched_along_its_axes(home):
    many = [
        triton.Config({"BLOCK": 16 << b}, num_warps=1 << w, num_stages=s)
        for b in range(4)
        for w in range(4)
        for s in range(1, 5)
    ]
    call(tuner.autotune(many, ["n"])(gather_add))
    (key,) = keys(home)
    space = registry.of(key).space(key.bucket, None)
    assert space.axes["BLOCK"] == [16, 32, 64, 128]
    assert len(space.starts) < len(many)
    assert len({config["num_stages"] for config in space.starts}) > 1
