"""vLLM's and SGLang's config files, both ways."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tuner.core import registry
from tuner.core.errors import BadInput
from tuner.core.key import Key
from tuner.core.space import Config
from tuner.core.target import Device, Target
from tuner.core.trial import Outcome, Phase, Trial, Winner
from tuner.db.queue import ClaimFilter
from tuner.exchange import tiles
from tuner.exchange.exporting import device_names, engine_files, moe_layers, spelled_for
from tuner.exchange.importing import read_files, store_all
from tuner.exchange.warm_start import warm_starts_for

SHARED = Path(__file__).resolve().parents[3] / "shared/formats"
MOE, H20 = registry.find("moe"), Target.parse("sm_90:78")
NAME = "E=8,N=256,device_name=NVIDIA_H20"
LAYER = {"experts": 8, "n": 256, "k": 512, "top_k": 2, "dtype": "bf16"}
TILES = Config(path="sorted", block_m=32, up_n=256, up_k=32, up_stages=5, down_n=32, down_k=128)
# What the engines' kernel takes. Any other key raises at its launch.
LAUNCH_KEYS = {*tiles.BLOCKS, "GROUP_SIZE_M", "num_warps", "num_stages"}


def key(m, target=H20, **changes):
    return Key.of(MOE, MOE.shape({**LAYER, "m": m, **changes}), target)


def put(store, its_key, config=TILES):
    with store.database.write() as connection:
        store.results.put(connection, [(Winner(its_key, config, 9.0, 10.0, 0.0, "it won"), ["m"])])


def entry(m=16, n=64, k=64, **others):
    return {"BLOCK_SIZE_M": m, "BLOCK_SIZE_N": n, "BLOCK_SIZE_K": k, "GROUP_SIZE_M": 1, **others}


def blocks(config):
    return tuple(config[name] for name in tiles.BLOCKS)


def test_vllm_gets_a_complete_file_that_says_it_is_borrowed(site, store, tmp_path):
    put(store, key(64))
    assert "borrowed" in site.run("export --format vllm", tmp_path / "out").stdout
    (path,) = (tmp_path / "out").iterdir()
    assert path.name == f"{NAME}.json"
    table = json.loads(path.read_text())
    assert "borrowed" in table.pop("triton_version")
    table = {int(tokens): config for tokens, config in table.items()}
    assert (min(table), max(table)) == (1, 16384)
    assert all(config.keys() == LAUNCH_KEYS for config in table.values())
    assert blocks(table[48]) == blocks(table[64]) == (32, 256, 32)
    assert table[64]["num_stages"] == 5
    # A winner for few tokens must not take over prefill.
    assert (table[1]["BLOCK_SIZE_M"], table[4096]["BLOCK_SIZE_M"]) == (16, 128)


def test_sglang_gets_a_pair_of_files_under_its_own_names(site, store, tmp_path):
    put(store, key(64, quant="fp8_block"))
    for _ in range(2):
        site.run("export --format sglang --triton-version 3.7.1", tmp_path)
    stem = f"{tmp_path}/configs/triton_3_7_1/{NAME},dtype=fp8_w8a8,block_shape=[128, 128]"
    up, down = (json.loads(Path(f"{stem}{end}.json").read_text()) for end in ("", "_down"))
    assert all(map(str.isdigit, up))
    assert [c["BLOCK_SIZE_M"] for c in up.values()] == [c["BLOCK_SIZE_M"] for c in down.values()]
    assert blocks(down["64"]) == (32, 32, 128)
    assert "borrowed" in Path(f"{stem}.json.borrowed.txt").read_text()


def test_sglang_gets_every_name_that_it_may_open_and_a_layers_own_comes_first(store):
    def exported(engine):
        layers = moe_layers(store.results.winners())
        files, clashes = engine_files(engine, layers, store.results, lambda _: ["X"], "3.6.0")
        assert clashes == []
        return {f.path.stem: f.layer.shape for f in files if not f.path.stem.endswith("_down")}

    put(store, key(64, experts=256, quant="fp8_channel"))
    plain, fused = (f"E={experts},N=256,device_name=X,dtype=fp8_w8a8" for experts in (256, 257))
    ends = ("", ",per_channel_quant=True")
    assert exported("sglang").keys() == {stem + end for stem in (plain, fused) for end in ends}
    assert exported("vllm").keys() == {plain}
    put(store, key(64, experts=257, top_k=3, quant="fp8_tensor"))
    found = exported("sglang")
    assert (len(found), found[fused]["experts"], found[plain]["experts"]) == (4, 257, 256)


def test_a_winner_that_engines_cannot_imitate_gives_way_to_its_best_tiled_rival(
    site, store, tmp_path
):
    its_key = key(1)
    store.queue.request([its_key], anew=True)
    job = store.queue.claim(
        "test", ClaimFilter([its_key.target], its_key.build, [its_key.source]), "0"
    )
    for depth, outcome, time_us in (
        (32, Outcome.OK, 12),
        (64, Outcome.OK, 11),
        (16, Outcome.WRONG, 1),
    ):
        store.results.record(job, Trial(TILES.but(up_k=depth), Phase.SEARCH, outcome, time_us))
    put(store, its_key, Config(path="tokenwise", warps=2, up_n=8, up_k=512, down_n=8, down_k=256))
    site.run("export --format vllm", tmp_path)
    assert blocks(json.loads((tmp_path / f"{NAME}.json").read_text())["1"]) == (32, 256, 64)


@pytest.mark.slow
def test_two_layers_with_one_name_and_a_file_that_is_not_ours(site, store, tmp_path, write):
    put(store, key(64))
    put(store, key(128))
    put(store, key(64, k=1024), TILES.but(up_n=128))
    theirs = write(f"{NAME}.json", "{}")
    assert "--force" in site.refusal("export --format vllm", theirs.parent, status=1)
    assert theirs.read_text() == "{}"
    assert "k=1024" in site.run("export --format vllm --force", theirs.parent).stderr
    assert json.loads(theirs.read_text())["64"]["BLOCK_SIZE_N"] == 256
    config = {
        "model_type": "mixtral",
        "hidden_size": 1024,
        "intermediate_size": 512,
        "vocab_size": 64,
    }
    config |= {"num_experts": 8, "num_experts_per_tok": 2, "num_hidden_layers": 1, "num_heads": 8}
    (tmp_path / "config.json").write_text(json.dumps(config))
    site.run("export --format vllm --tp 2 --model", tmp_path, theirs.parent)
    assert json.loads(theirs.read_text())["64"]["BLOCK_SIZE_N"] == 128


@pytest.mark.slow
def test_exports_that_cannot_be_made(site, store, tmp_path):
    assert "no winner of moe" in site.refusal("export --format vllm", tmp_path, status=1)
    assert "is a folder" in site.refusal("export", tmp_path)
    put(store, key(1, Target.parse("gfx942:38")))
    assert "--device-name" in site.refusal("export --format vllm", tmp_path)
    with pytest.raises(BadInput, match="cannot stand in a file's name"):
        spelled_for("vllm", "../x")


def int4_key(m, target, **changes):
    tunable = registry.find("vllm-moe")
    return Key.of(tunable, tunable.shape(LAYER | {"m": m, "quant": "int4_g64"} | changes), target)


def exported_int4(store, engine="vllm"):
    layers = moe_layers(store.results.winners(), engine)
    return engine_files(engine, layers, store.results, lambda _: ["AMD_Instinct_MI300X"], "3.6.0")[
        0
    ]


def test_only_vllms_own_int4_winners_are_exported_and_they_come_back_as_hints(store, write):
    target = Target.parse("gfx942:304")
    put(store, key(1024, target, quant="int4_g64"), TILES.but(up_k=64))
    assert exported_int4(store) == []
    config = registry.find("vllm-moe").default(int4_key(64, target).bucket, target)
    put(store, int4_key(64, target), config := config.but(GROUP_SIZE_M=8, waves_per_eu=2))
    assert exported_int4(store, "sglang") == []
    (file,) = exported_int4(store)
    assert file.path.name == "E=8,N=256,device_name=AMD_Instinct_MI300X,dtype=int4_w4a16.json"
    table, own = json.loads(file.text), {"BLOCK_SIZE_M": 64, "GROUP_SIZE_M": 1, "SPLIT_K": 1}
    assert (table["64"], table["1024"]) == (config, own)
    assert "vLLM's own choice" in table["triton_version"]

    (content,) = read_files([write(file.path.name, file.text)])
    assert not content.skipped
    store_all(store, [content], [])
    for quant in ("int4_g32", "int4_g128"):
        assert warm_starts_for(store.results, int4_key(64, target, k=7168, quant=quant)) == [config]
    assert warm_starts_for(store.results, key(64, target, quant="int4_g64")) == []


def test_no_batch_that_vllm_gives_its_cuda_kernel_finds_tritons_tiles(store):
    for m in (1, 16, 32):
        put(store, int4_key(m, H20), Config(entry(128, 16, 32, SPLIT_K=1)))
    (file,) = exported_int4(store)
    table = {int(m): config for m, config in json.loads(file.text).items() if m.isdigit()}
    for m in range(1, 65):
        config = table[min(table, key=lambda count: abs(count - m))]
        is_on_cuda_kernel = m * LAYER["top_k"] / LAYER["experts"] <= 6
        assert ("BLOCK_SIZE_K" in config, config["BLOCK_SIZE_M"] > 16) == (
            not is_on_cuda_kernel,
        ) * 2


def test_device_names():
    nvl = Device(0, Target.parse("sm_90:132"), "NVIDIA H200 NVL", "a")
    assert device_names("vllm", nvl.target, [nvl]) == ["NVIDIA_H200"]
    assert device_names("sglang", nvl.target, [nvl]) == ["NVIDIA_H200_NVL"]
    assert device_names("vllm", nvl.target, []) == ["NVIDIA_H100_80GB_HBM3", "NVIDIA_H200"]
    virtual = Device(0, Target.parse("gfx942:304"), "AMD Instinct MI300X VF", "a")
    assert "AMD_Instinct_MI300X" in device_names("vllm", virtual.target, [virtual])
    assert device_names("vllm", Target.parse("gfx942:80"), []) == ["AMD_Instinct_MI308X"]
    radeon = Device(0, Target.parse("gfx1100:84"), "Radeon RX 7900 XT/7900  XTX", "a")
    assert device_names("vllm", radeon.target, [radeon]) == ["Radeon_RX_7900_XT_7900_XTX"]


def test_stages_that_would_overflow_shared_memory_are_dropped():
    deep, shape = TILES.but(block_m=128, up_n=128, up_k=64, up_stages=12), key(4096).bucket
    on_nvidia, _ = tiles.engine_configs(deep, shape, H20)
    on_amd, _ = tiles.engine_configs(deep.but(kpack=2), shape, Target.parse("gfx942:304"))
    assert (on_nvidia["num_stages"], on_amd["num_stages"], on_amd["kpack"]) == (7, 2, 2)


def test_an_engines_file_gives_hints_for_any_k_and_never_winners(store, write):
    up = {
        "triton_version": "3.4.0",
        "1": entry(),
        "24": entry(32, 128, num_warps=8),
        "512": entry(64),
    }
    down = {"1": entry(n=32, USE_TMA=True), "512": {"USE_TMA": False}}
    paths = write(f"{NAME}.json", json.dumps(up)), write(f"{NAME}_down.json", json.dumps(down))
    assert store_all(store, read_files(paths), []).hints > 0
    assert store_all(store, read_files(paths), []).hints == 0
    assert store.results.winners() == []
    (hint,) = warm_starts_for(
        store.results, key(32, Target.parse("sm_90:132"), k=7168, dtype="fp16")
    )
    assert (hint["block_m"], hint["up_n"], hint["up_warps"], hint["down_n"]) == (32, 128, 8, 32)
    assert [hint["block_m"] for hint in warm_starts_for(store.results, key(16384))] == [64]
    for other in (key(32, n=512), key(32, quant="fp8_block"), key(32, Target.parse("gfx942:304"))):
        assert warm_starts_for(store.results, other) == []


@pytest.mark.parametrize(
    ("odd", "cause"),
    [
        ('"1": null', "entry '1': a config must be an object, not null"),
        ('"note": {}', "entry 'note': a token count must be"),
        (f'"1": {json.dumps(entry(m="big"))}', "entry '1': BLOCK_SIZE_M must be"),
        ('"1": {"BLOCK_SIZE_M": 16}', "entry '1': it lacks BLOCK_SIZE_N"),
        (f'"1": {json.dumps(entry())}, "1": {json.dumps(entry(64))}', "repeated key"),
    ],
)
def test_an_odd_entry_costs_only_itself(write, odd, cause):
    name = "N=512,K=256,device_name=NVIDIA_H200,dtype=fp8_w8a8_channelwise.json"
    (content,) = read_files([write(name, f'{{{odd}, "16": {json.dumps(entry(32))}}}')])
    found = {(its.bucket["quant"], hint["block_m"]) for its, hint in content.hints}
    assert found == {("fp8_channel", 32)}
    assert [(cause in reason, count) for reason, count in content.skipped.items()] == [(True, 1)]


def test_a_file_with_a_fused_shared_expert_serves_the_unfused_layer_too(write):
    path = write("E=257,N=256,device_name=NVIDIA_H20.json", json.dumps({"1": entry()}))
    assert {its.bucket["experts"] for its, _ in read_files([path])[0].hints} == {256, 257}


def test_a_block_fp8_gemm_never_steps_over_a_scale(write):
    name = "N=512,K=256,device_name=AMD_Instinct_MI300X,dtype=fp8_w8a8,block_shape=[128,128].json"
    (content,) = read_files([write(name, json.dumps({"8": entry(k=256, kpack=2)}))])
    found = {
        (its.kernel, its.target[:6], hint["block_k"], hint["kpack"]) for its, hint in content.hints
    }
    assert found == {("linear", "gfx942", 128, 2)}


@pytest.mark.slow
def test_a_hint_is_tried_and_verified_when_its_shape_is_tuned(site, write):
    site.configure(trials=2)
    path = write("E=2,N=16,device_name=NVIDIA_L4.json", json.dumps({"1": entry(16, 32, 16)}))
    site.run("import --target cpu", path)
    shape = "moe m=1 experts=2 n=16 k=16 top_k=1 dtype=fp16"
    site.run(f"tune {shape}")
    trials = site.json(f"show {shape}")["trials"]
    assert "ok" in {trial["outcome"] for trial in trials if trial["config"].get("up_k") == 16}


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        (f"{NAME},dtype=int8_w8a16.json", "int8_w8a16"),
        ("E=8,N=48,device_name=NVIDIA_H20,dtype=int4_w4a16.json", "divides N=48"),
        (f"{NAME},dtype=fp8_w8a8,block_shape=[1,128].json", "blocks of [1, 128]"),
        (f"{NAME},backend=flydsl.json", "flydsl"),
        ("E=8,N=256,device_name=Intel(R)_Arc.json", "no GPU that tuner knows"),
    ],
)
def test_files_that_do_not_apply_say_why(write, name, reason):
    (content,) = read_files([write(name, json.dumps({"1": entry()}))])
    assert reason in content.not_applicable
    assert content.hints == []


@pytest.mark.parametrize(
    ("name", "table", "cause"),
    [
        ("renamed.json", {"1": entry()}, "tells its layer by its name"),
        ("other.json", {"hidden_size": 1}, "is not from `tuner export`"),
        (f"{NAME}.json", {"1": entry(m="big")}, "entry '1': BLOCK_SIZE_M must be"),
        (f"{NAME}.json", [], "maps token counts to configs"),
    ],
)
def test_refusals(write, name, table, cause):
    with pytest.raises(BadInput, match=cause):
        read_files([write(name, json.dumps(table))])


_SIZES = st.sampled_from([16, 32, 64, 128, 256, 512, 0, 48, -1, 2**40, "64", None, 1.5])
_ENTRIES = st.fixed_dictionaries(
    dict.fromkeys(tiles.BLOCKS, st.sampled_from([16, 64, 256])),
    optional=dict.fromkeys(("num_warps", "num_stages", "block_size_k", "USE_TMA"), _SIZES),
)


@settings(max_examples=60)
@given(st.dictionaries(st.integers(1, 20_000), _ENTRIES, min_size=1, max_size=3))
def test_every_hint_is_a_config_that_the_kernel_allows(write, table):
    try:
        (content,) = read_files([write(f"{NAME}.json", json.dumps(table))])
    except BadInput as error:
        assert ": entry '" in str(error)
        return
    assert content.hints or content.skipped or content.not_applicable
    for its_key, hint in content.hints:
        assert MOE.problem(hint, key(its_key.bucket["m"], top_k=1).bucket, H20) is None


if SHARED.is_dir():

    def test_real_files_are_read_or_say_why_not(site):
        rows = site.json("import --target gfx942:304", SHARED)["files"]
        assert len(rows) == sum(path.is_file() for path in SHARED.rglob("*"))
        for row in rows:
            assert bool(row["hints"] or row["shapes"]) == ("flydsl" not in row["path"]), row
            assert bool(row["not_applicable"]) == ("flydsl" in row["path"])
