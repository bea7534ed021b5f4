import json

import pytest

GEMM = "linear m=4096 n=4096 k=4096 dtype=bf16"


@pytest.mark.slow
def test_a_default_fits_and_uses_the_matrix_unit(site):
    (row,) = site.json(f"check --target gfx1201 {GEMM}")
    assert (row["fits"], row["matrix_unit"], row["spills"]) == (True, True, 0)
    assert 0 < row["shared_bytes"] <= 65536
    assert 0 < row["registers"] * row["waves_per_simd"] <= 1536


@pytest.mark.slow
def test_a_config_that_overflows_shared_memory_fails(site):
    config = {"block_m": 64, "block_n": 64, "block_k": 128, "num_stages": 6}
    done = site.run(
        f"check --json --target sm_89:128 {GEMM} --config", json.dumps(config), status=1
    )
    (row,) = json.loads(done.stdout)
    assert (row["config"], row["fits"], row["spills"]) == (config, False, 0)
    assert row["shared_bytes"] > 101376
    assert "shared memory" in done.stderr


def test_a_config_that_the_chip_rules_out_is_no_bad_input(site):
    config = {"block_m": 64, "block_n": 64, "block_k": 64, "schedule": "persistent"}
    words = f"check --target gfx942 {GEMM} --config"
    assert "no tensor descriptors" in site.refusal(words, json.dumps(config), status=1)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (f"--target cpu {GEMM}", "name a GPU"),
        ("--target gfx942", "either KERNEL"),
        (f"--target gfx942 {GEMM} --config [1]", "JSON object"),
        (f'--target gfx942 {GEMM} --config {{"blok_m":16}}', "no field 'blok_m'"),
        ("--target gfx942 toy m=1 n=1", "cannot be compiled"),
    ],
)
def test_bad_input(site, words, cause):
    assert cause in site.refusal(f"check {words}")


TILES = {"block_m": 16, "block_n": 32, "block_k": 64, "num_stages": 2}
SKINNY = "--target gfx942:304 linear m=16 n=256 k=128 dtype=bf16"
UNCOMPILED = """
    import tuner
    from tuner.core import registry
    from tuner.kernels.runtime.binaries import ready_marker, specializations

    linear, target = registry.find("linear"), tuner.Target.parse("gfx942:304")
    for m in range(9, 17):
        shape = linear.shape({"m": m, "n": 256, "k": 128, "dtype": "bf16"})
        config = tuner.lookup("linear", device=str(target), **shape).config
        config = config if config.backend == "triton" else linear.default(shape, target)
        call = linear.with_outputs(linear.example(shape, target))
        for each in specializations(linear.plan(call, config, target), call, target):
            print(ready_marker(each.signature).exists())
"""


@pytest.fixture
def upgraded(site, tmp_path):
    """Has an earlier Triton's winner for SKINNY, whose bucket is split three ways."""
    overrides = [[9, 10, {"backend": "blas"}], [11, 12, TILES | {"block_n": 64}]]
    winner = {
        "target": "gfx942:304", "kernel": "linear", "shape": site.json(f"lookup {SKINNY}")["shape"],
        "source": "0" * 24, "build": "triton-3.5.1", "bucketed": ["m"], "config": TILES,
        "time_us": 1.0, "default_us": 1.0, "error": 0.0, "reason": "", "overrides": overrides,
    }  # fmt: skip
    file = tmp_path / "winners.json"
    file.write_text(json.dumps({"format": "tuner-winners", "version": 1, "winners": [winner]}))
    site.run("import", file)
    return site


@pytest.mark.slow
def test_check_and_compile_take_every_config_that_lookups_give(upgraded, tmp_path):
    *rows, stand_in = upgraded.json(f"check {SKINNY}")
    assert stand_in["source"] == "default" and stand_in["shared_bytes"]
    assert [(row["shape"]["m"], row["config"], row["source"]) for row in rows] == [
        (16, TILES, "nearest"),
        (12, TILES | {"block_n": 64}, "nearest"),
        (10, {"backend": "blas"}, "nearest"),
    ]
    cache = {"TRITON_CACHE_DIR": str(tmp_path / "triton")}
    assert upgraded.run(f"compile {SKINNY}", **cache).stdout.startswith("3 configs of 1 shapes")
    assert not list(upgraded.home.glob("spool/*"))
    assert upgraded.python(UNCOMPILED, TRITON_INTERPRET="0", **cache).stdout == "True\n" * 8


@pytest.mark.slow
def test_int4_is_compiled_with_and_without_zero_points(site, tmp_path):
    code = """
        import torch, tuner
        from tuner import kernels
        from tuner.core import registry
        from tuner.integrations.engines.served import call_of
        from tuner.kernels.runtime.binaries import ready_marker, specializations

        linear, target = registry.find("linear"), tuner.Target.parse("gfx942:304")
        x, codes = torch.ones(1, 64).half(), torch.ones(64, 32).byte()
        for zeros in (None, codes[:, :1]):
            w = kernels.pack_weights(codes, x.T, zeros)
            call = linear.with_outputs(call_of(linear, x=x, w=w))
            plan = linear.plan(call, linear.default(linear.shape_of(call), target), target)
            for each in specializations(plan, call, target):
                print(each.signature, ready_marker(each.signature).exists())
    """
    cache = {"TRITON_CACHE_DIR": str(tmp_path / "triton")}
    site.run("compile --target gfx942:304 linear m=1 n=64 k=64 dtype=fp16 quant=int4_g64", **cache)
    lines = site.python(code, TRITON_INTERPRET="0", **cache).stdout.splitlines()
    assert list(dict(map(str.split, lines)).values()) == ["True", "True"]


@pytest.mark.slow
def test_an_engine_s_kernel_does_not_fit_just_because_its_launcher_failed(site):
    words = "check --target gfx942:304 vllm-linear m=16 n=128 k=128 dtype=bf16"
    assert "launcher does not run here" in site.refusal(words, status=1)


@pytest.mark.parametrize(
    ("command", "n", "cause"),
    [("compile", 301, "no forecast"), ("compile", 305, "no default"), ("check", 305, "no default")],
)
def test_a_shape_whose_tunable_raises_fails_with_the_cause(site, tmp_path, command, n, cause):
    site.environment |= {"TRITON_CACHE_DIR": str(tmp_path), "FAULT_FILE": str(tmp_path / "fault")}
    words = f"{command} --target gfx942:304 fragile n={n}"
    problem = f"its Tunable raised LookupError: {cause}"
    assert site.refusal(words, status=1).endswith(f"fragile n={n}: {problem}")
    (row,) = json.loads(site.run(words, "--json", status=1).stdout)
    assert (row["shape"], row["fits"], row["problem"]) == ({"n": n}, False, problem)


@pytest.mark.slow
def test_the_shapes_after_one_whose_tunable_raises_are_compiled(site, tmp_path):
    code = """
        from contextlib import closing
        from fragile_tunable import FRAGILE, NO_DEFAULT, UNFORESEEN
        from tuner import Target
        from tuner.core.home import Home
        from tuner.daemon.compilers import Compilers
        from tuner.diagnosis.fit import check_fit, compile_steps
        from tuner.settings import Settings

        home, target = Home.from_environment(), Target.parse("gfx942:304")
        shapes = [(FRAGILE, {"n": n}) for n in (UNFORESEEN, NO_DEFAULT, 8)]
        with closing(Compilers(Settings.load(home), home.folder("cache"))) as compilers:
            fits = check_fit(shapes, target, compilers, every_binary=True)
            assert [(fit.fits, fit.shared_bytes) for fit in fits] == [
                (False, None), (False, None), (True, 0)
            ]
            assert compile_steps(shapes, target, compilers) == fits[:2]
    """
    site.python(code, FAULT_FILE=str(tmp_path / "fault"))


@pytest.mark.parametrize(
    ("words", "cause"), [(f"--target cpu {GEMM}", "name a GPU"), ("--target h200", "either KERNEL")]
)
def test_bad_input_to_compile(site, words, cause):
    assert cause in site.run(f"compile {words}", status=2).stderr.splitlines()[-1]
