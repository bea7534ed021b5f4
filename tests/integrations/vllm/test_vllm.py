"""The plugin in the real vLLM, whose engine and Triton kernels run on the interpreter.

TUNER_TEST_VLLM names one folder for each release to test, separated as in PATH.
"""

import json
import os
import sys
import textwrap
from pathlib import Path

import pytest
from support.installation import PLUGINS, ROOT, Installation, finish

from tuner.benchmark.offline import OFFLINE
from tuner.core import registry
from tuner.core.errors import BadInput
from tuner.core.space import Config
from tuner.core.target import Target
from tuner.integrations.vllm import ENGINE

HOST = ROOT / "tests" / "support" / "vllm_host"
RELEASES = list(filter(None, os.environ.get("TUNER_TEST_VLLM", "").split(os.pathsep)))
MIXTRAL = {
    "model_type": "mixtral", "hidden_size": 256, "intermediate_size": 128, "vocab_size": 64,
    "num_local_experts": 8, "num_experts_per_tok": 2, "num_hidden_layers": 1,
    "num_attention_heads": 8, "torch_dtype": "bfloat16",
}  # fmt: skip


@pytest.fixture(params=RELEASES or [None], ids=lambda folder: Path(folder or "none").name)
def server(request, tmp_path):
    if request.param is None:
        pytest.skip("TUNER_TEST_VLLM names no vLLM")
    variables = {
        "PYTHONPATH": os.pathsep.join(
            map(str, (ROOT, PLUGINS, HOST, request.param, ROOT / "tests"))
        ),
        "PYTHONDONTWRITEBYTECODE": "",  # or each process would compile vLLM's source
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_CACHE_ROOT": str(tmp_path / "vllm"),
        "TRITON_CACHE_DIR": str(tmp_path / "triton"),
    }
    with Installation(tmp_path / "home", **OFFLINE, **variables) as installation:
        yield installation


def play(server, command, *scenarios):
    """What the scenarios found, and the plugin's lines in the log."""
    done = server.run(command, sys.executable, HOST / "scenarios.py", *scenarios)
    lines = (done.stdout + done.stderr).splitlines()
    (found,) = (line.removeprefix("FOUND") for line in lines if line.startswith("FOUND"))
    return json.loads(found), [line.partition("tuner: ")[2] for line in lines if "tuner: " in line]


@pytest.mark.slow
def test_our_kernels_serve_every_layer_and_agree_with_transformers(server):
    names = ("shared_expert", "windowed", "encoder", "tower", "compiled_linear")
    found, log = play(
        server, "run --kernels --", *names[:3], "calls", *names[3:], "left_to_vllm", "holds"
    )
    assert_binaries_were_forecast(server, found.pop("calls"))
    assert {name: found[name]["error"] < 1e-4 for name in names} == dict.fromkeys(names, True), (
        found
    )
    assert found["shared_expert"]["answers"] == [[3, 8]]
    assert set(found["shared_expert"]["copied"]) == {False}
    assert log.count("attention: 2 layers on tuner's kernel, 0 on vLLM's") == 3
    assert "moe: 2 layers on tuner's kernel, 0 on vLLM's" in log
    assert "linear: 7 layers on tuner's kernel, 0 on vLLM's" in log
    assert not [line for line in log if "stay" in line or "failed" in line]
    assert found["holds"] == {"loading": True, "failed": False, "waking": True, "awake": False}
    left = found["left_to_vllm"]
    assert [name == "TRITON_ATTN" for name in left["towers"]] == [True, False, False]
    assert left["replaced"] == [True, True, False, False, False, False]
    assert "attention: tuner's kernel serves: the engine has nothing that runs" in log
    assert "insists" in left["draft"]
    assert "mask" in left["experts"]
    assert left["graphed"] == [512, 0, 0]
    (graph,) = found["compiled_linear"]["graphs"]
    assert "tuner_linear" in graph
    misses = [json.loads(path.read_text())["key"] for path in server.home.glob("spool/*.json")]
    attention = [json.loads(key["shape"]) for key in misses if key["kernel"] == "attention"]
    assert {shape["head_dim"] for shape in attention} == {32, 24, 16, 40}


@pytest.mark.slow
def test_two_ranks_tune_their_model_together_and_keep_what_vllm_wins(server, tmp_path):
    from support.vllm_server import HttpServer

    server.configure(trials=1)
    ranks = "--tensor-parallel-size", "2", "--worker-cls", "skinny_gemm.SkinnyWorker"
    with (http := HttpServer(server, tmp_path, *ranks)).serving():
        assert http.error_on([5, 9, 2]) < 1e-4
        assert http.post("collective_rpc", method="rows_left_to_vllm") == {"results": [[2], [2]]}
    lines = http.log.read_text().splitlines()
    log = [line.partition("tuner: ")[2] for line in lines if "tuner: " in line]
    winners = server.json("list")
    ours = [row for row in winners if row["kernel"] != "vllm-moe"]
    assert {row["kernel"] for row in ours} == {"attention", "moe", "linear"}
    assert f"{len(ours)} of {len(ours)} shapes are tuned" in log, log
    assert [row["shape"]["m"] for row in winners if row not in ours] == [2]  # which vLLM has kept
    assert not list(server.home.glob("spool/*.json"))
    races = [line for line in log if "was raced in 2 buckets" in line]
    assert any(line.startswith("moe: ") for line in races), log
    assert any(line.endswith("of 128 x 64, and keeps those of 2 rows") for line in races), log
    (stopped,) = server.json("daemon status")["servers"]
    assert stopped["ranks"] == 2
    assert stopped["current"] > 0 == stopped["improved"]
    assert set(races) <= set(stopped["verdicts"])


def assert_binaries_were_forecast(server, calls):
    """Were those calls made on a GPU."""
    code = """
        import json, sys, tuner
        from tuner.core import registry
        from tuner.kernels.runtime.binaries import specializations
        from tuner.kernels.runtime.plan import Call

        def binaries(name, data, target=tuner.Target.parse("sm_90:132")):
            tunable = registry.find(name)
            call = tunable.with_outputs(Call.from_json(data))
            bucket = tunable.bucket(tunable.shape_of(call))
            plan = tunable.plan(call, tunable.default(bucket, target), target)
            return {str(bucket), *(each.signature for each in specializations(plan, call, target))}

        calls = json.load(open(sys.argv[1]))
        known = {each for call in calls["forecast"] for each in binaries(*call)}
        assert {name for name, _ in calls["made"]} == {"attention", "moe", "linear"}
        for call in calls["made"]:
            assert binaries(*call) <= known, call
        for name, call in calls["forecast"]:  # and `--tune` would time those very binaries
            tunable, target = registry.find(name), tuner.Target.parse("sm_90:132")
            tuned = tunable.call_like(call, tunable.shape_of(Call.from_json(call)), target)
            assert binaries(name, tuned) == binaries(name, call), (call, tuned)
    """
    (file := server.home / "calls.json").write_text(json.dumps(calls))
    finish(server.spawn("-c", textwrap.dedent(code), file, TRITON_INTERPRET="0"))


@pytest.mark.slow
def test_the_second_start_runs_vllms_own_kernels_on_stored_configs(server):
    server.configure(trials=2)
    first, log = play(server, "run --", "short_experts", "block_gemm")
    moe = first["short_experts"]
    assert moe["mode"] == "frozen"
    # The largest batch is vLLM's own, at the start; the daemon is free again by the first request.
    assert not moe["launches"]["1"]["held"]
    assert all(launch["held"] for tokens, launch in moe["launches"].items() if tokens == "32")
    assert not [line for line in log if "layers on" in line or "keeps" in line]

    int4 = {"m": 1, "experts": 2, "n": 32, "k": 64, "top_k": 2}
    int4 |= {"dtype": "fp16", "quant": "int4_g32", "activation": "silu"}
    server.miss("vllm-moe", **int4)
    server.run("daemon start")
    server.run("wait --timeout 400")
    rows = server.json("list")
    winners = {(row["kernel"], row["shape"]["m"]): row for row in rows}
    assert winners.keys() >= {("vllm-moe", 1), ("vllm-linear", 4)}, server.run("daemon status")
    tried = [json.loads(config) for (config,) in server.sql("SELECT config FROM trials")]
    for own in (moe["launches"]["1"]["tiles"], first["block_gemm"]["tiles"]):
        assert own in map(tiles, tried)
    assert {"BLOCK_SIZE_M": 16, "GROUP_SIZE_M": 1, "SPLIT_K": 1} in tried  # its own for int4
    assert all(row["default_us"] for row in rows)
    assert server.sql("SELECT detail FROM trials WHERE outcome != 'ok'") == []
    (stopped,) = server.json("daemon status")["servers"]
    assert (stopped["name"], stopped["waiting"], stopped["untimed"]) == ("qwen3_moe", 0, 0)

    # Whichever won here, the next start must be seen to take what is stored.
    exported = json.loads(server.run("export -").stdout)
    for winner in exported["winners"]:
        winner["config"] |= {"BLOCK_SIZE_M": 32, "BLOCK_SIZE_N": 16, "BLOCK_SIZE_K": 32}
    (edited := server.home / "edited.json").write_text(json.dumps(exported))
    server.run("import --replace", edited)
    second, _ = play(server, "run --", "short_experts", "block_gemm", "int4_experts")
    served = [launch["tiles"] for launch in second["short_experts"]["launches"].values()]
    assert {*map(tuple, served), tuple(second["block_gemm"]["tiles"])} == {(32, 16, 32)}
    assert second["short_experts"]["error"] < 1e-4
    assert second["block_gemm"]["error"] < 1e-2
    awq = second["int4_experts"]
    assert awq["error"] < 4e-3
    assert awq["answers"] == [[int4]]
    assert [(tiles(each), each["has_zp"]) for each in awq["served"]] == [([32, 16, 32], True)] * 2
    for served, audited in zip(awq["served"], awq["audited"], strict=True):
        assert audited == {name: served[name] for name in audited}


def tiles(config):
    return [config.get(f"BLOCK_SIZE_{axis}") for axis in "MNK"]


@pytest.mark.slow
def test_vllms_kernels_compile_without_a_gpu_and_vllm_reads_the_export(server, tmp_path):
    code = """
        import os, subprocess, sys
        from tuner.core import registry
        from tuner.core.home import Home
        from tuner.core.key import Key
        from tuner.core.target import CPU, Target
        from tuner.core.trial import Winner
        from tuner.db import Store

        moe, gemm = registry.find("vllm-moe"), registry.find("vllm-linear")
        layer = moe.shape(dict(m=64, experts=8, n=128, k=256, top_k=2, dtype="bf16"))
        projection = gemm.shape(dict(m=64, n=256, k=256, dtype="bf16"))
        int4, mi300x = moe.shape(layer | dict(quant="int4_g64")), Target.parse("gfx942:304")
        binaries = moe.compile(*moe.variants(int4), moe.default(int4, mi300x), mi300x, None)
        assert [each.name for each in binaries] == ["fused_moe_kernel_gptq_awq"] * 2
        for target in map(Target.parse, ("sm_90:132", "gfx942:304")):
            for tunable, shape, launches in ((moe, layer, 2), (gemm, projection, 1)):
                binaries = tunable.compile(shape, tunable.default(shape, target), target, None)
                assert [each.matrix_unit for each in binaries] == [True] * launches, binaries

        untuned = [int4 | dict(m=m) for m in (1, 16, 20, 256, 9000)]
        stock = list(map(moe.incumbent, untuned))
        configs = [moe.default(each, CPU).but(GROUP_SIZE_M=8) for each in (layer, int4)]
        with Store(Home.from_environment()) as store, store.database.write() as connection:
            for shape, config in zip((layer, int4), configs):
                winner = Winner(Key.of(moe, shape, CPU), config, 1.0, 2.0, 0.0, "it won")
                store.results.put(connection, [(winner, ["m"])])
        folder = os.environ["VLLM_TUNED_CONFIG_FOLDER"]
        subprocess.check_call([sys.executable, "-m", "tuner", "export", "--format=vllm", folder])
        moe.launches()._vllm.get_moe_configs.cache_clear()
        assert [moe.incumbent(layer), moe.incumbent(int4)] == configs
        assert list(map(moe.incumbent, untuned)) == stock
    """
    done = server.python(code, TRITON_INTERPRET="0", VLLM_TUNED_CONFIG_FOLDER=str(tmp_path / "out"))
    assert "1 buckets measured" in done.stdout


def test_the_plugin_is_inert_until_asked_for_and_never_raises(site):
    code = """
        import os, sys
        from tuner.integrations.vllm import register
        before = dict(os.environ), list(sys.meta_path)
        register()
        print(before == (dict(os.environ), list(sys.meta_path)), os.environ.get("TUNER_MODE"))
    """
    assert site.python(code).stdout == "True None\n"
    assert site.python(code, TUNER_VLLM="off").stdout == "True None\n"
    assert site.python(code, TUNER_VLLM="kernels", TUNER_MODE="off").stdout == "True off\n"
    assert site.python(code, TUNER_VLLM="kernels").stdout == "False frozen\n"
    misspelt = site.python(code, TUNER_VLLM="kernals")
    assert misspelt.stdout == "True None\n"
    assert "kernals" in misspelt.stderr
    assert "kernals" in site.refusal("run -- true", TUNER_VLLM="kernals")
    assert "--tune must be a time" in site.refusal("run --tune soon -- true")
    unclear = site.python(code, TUNER_VLLM="kernels", TUNER_TUNE="soon")
    assert unclear.stdout == "False frozen\n"
    assert "TUNER_TUNE must be a time" in unclear.stderr


def test_a_vllm_whose_insides_have_moved_costs_a_warning(site, tmp_path):
    package = tmp_path / "vllm"
    (package / "v1" / "attention").mkdir(parents=True)
    (package / "plugins.py").write_text("def load_general_plugins(): print('loaded')")
    for name in ("__init__", "v1/attention/selector"):
        (package / f"{name}.py").touch()
    code = "import vllm.plugins, vllm.v1.attention.selector; vllm.plugins.load_general_plugins()"
    paths = os.pathsep.join([str(tmp_path), site.environment["PYTHONPATH"]])
    done = site.run("run --kernels --", sys.executable, "-c", code, PYTHONPATH=paths)
    assert done.stdout == "loaded\n"
    assert "vllm.v1.attention.selector failed" in done.stderr


def test_a_plugin_that_loads_late_reaches_names_imported_before_it(site, tmp_path):
    package = tmp_path / "vllm"
    (package / "v1" / "attention").mkdir(parents=True)
    (package / "ray").mkdir()
    for name, text in {
        "__init__": "",
        "v1/attention/selector": "import functools; _cached_get_attn_backend = functools.cache(id)",
        "user": "from vllm.v1.attention.selector import _cached_get_attn_backend",
        "ray/ray_env": "DEFAULT_ENV_VAR_PREFIXES = {'VLLM_'}",
    }.items():
        (package / f"{name}.py").write_text(text)
    code = """
        import os, vllm.user, vllm.v1.attention.selector as selector
        from tuner.integrations.vllm import register
        stock = vllm.user._cached_get_attn_backend
        register()
        from vllm.ray.ray_env import DEFAULT_ENV_VAR_PREFIXES
        print(stock is not vllm.user._cached_get_attn_backend is selector._cached_get_attn_backend)
        print(*sorted(DEFAULT_ENV_VAR_PREFIXES), os.path.exists(os.environ["TUNER_SNAPSHOT"]))
    """
    paths = os.pathsep.join([str(tmp_path), site.environment["PYTHONPATH"]])
    elsewhere = str(tmp_path / "of-another-node")
    done = site.python(code, PYTHONPATH=paths, TUNER_VLLM="attention", TUNER_SNAPSHOT=elsewhere)
    assert done.stdout == "True\nTUNER_ VLLM_ True\n"
    assert "of-another-node is not here" in done.stderr


def test_which_parts_are_asked_for():
    parts_in = ENGINE.parts_in
    assert parts_in("") == parts_in(" Configs ") == {"configs"}
    assert parts_in("kernels") == {"configs", "attention", "moe", "linear"}
    assert parts_in("moe, linear") == {"configs", "moe", "linear"}
    with pytest.raises(BadInput, match="TUNER_VLLM"):
        parts_in("off,moe")


@pytest.mark.slow
def test_a_plan_for_vllm_has_only_the_kernels_that_take_configs(site, tmp_path):
    def plan(config, *words):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return "plan --for vllm --target gfx942:304 --model", tmp_path, *words

    rows = site.json(*plan(MIXTRAL))
    assert {row["kernel"] for row in rows} == {"vllm-moe"}
    assert {row["shape"]["m"] for row in rows} == {2**power for power in range(15)}
    blocks = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    rows = site.json(*plan(MIXTRAL | {"quantization_config": blocks}))
    assert {row["kernel"] for row in rows} == {"vllm-moe", "vllm-linear"}
    rounded = {"quant_method": "auto-round", "bits": 4, "group_size": 64}
    rows = site.json(*plan(MIXTRAL | {"quantization_config": rounded}))
    found = {(row["kernel"], row["shape"]["quant"], row["served"]) for row in rows}
    assert found == {("vllm-moe", "int4_g64", True)}
    dense = {name: value for name, value in MIXTRAL.items() if "expert" not in name}
    assert "--kernels" in site.refusal(*plan(dense | {"model_type": "llama"}))
    assert "--for goes with" in site.refusal("tune --for vllm linear m=1 n=8 k=8 dtype=fp16")


def test_no_step_of_the_block_gemm_may_span_two_scales():
    gemm, target = registry.find("vllm-linear"), Target.parse("gfx942:304")
    shape = gemm.shape({"m": 64, "n": 512, "k": 512, "dtype": "bf16"})
    config = gemm.default(shape, target)
    assert gemm.allows(config, shape, target)
    assert not gemm.allows(config.but(BLOCK_SIZE_K=256), shape, target)
    assert not gemm.allows(Config(block_m=64), shape, target)


@pytest.mark.parametrize("target", ["gfx942:304", "gfx1100:96", "sm_80:108"])
@pytest.mark.parametrize(("n", "m"), [(96, 1), (96, 4096), (768, 256), (768, 16384)])
def test_no_step_of_the_int4_kernel_may_read_past_a_row(target, n, m):
    moe, target = registry.find("vllm-moe"), Target.parse(target)
    fields = {"m": m, "experts": 64, "n": n, "k": 2048, "top_k": 8, "dtype": "bf16"}
    shape = moe.shape(fields | {"quant": "int4_g32"})
    default, space = moe.default(shape, target), moe.space(shape, target)
    assert default in space.starts and len(space.starts) > 2
    assert all(moe.allows(config, shape, target) for config in space.starts)
    assert max(space.axes["BLOCK_SIZE_K"]) == {96: 32, 768: 256}[n]
    assert moe.allows(default.but(BLOCK_SIZE_K=64), shape, target) == (n == 768)
    assert "SPLIT_K" in moe.problem(default.but(SPLIT_K=None), shape, target)
