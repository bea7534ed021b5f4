"""tuner's public calls, as compiled for six AMD chips, against their references.

Compiling every default for every chip takes too long for CI: `python -m support.amdgcn` does that.
Here each chip runs every kernel, and the chips take turns through its schemes and their defaults.
"""

from collections import Counter, defaultdict
from itertools import islice

import pytest
import torch
from support.amdgcn import cases
from support.amdgcn.process import CHIPS
from support.moe import tiles

from tuner import Config, Target, TunerError, kernels
from tuner.core import registry
from tuner.kernels.gemm.config import Tiles
from tuner.kernels.quant.scheme import SCHEMES

pytestmark = pytest.mark.slow

MAIN_KERNELS = ("tiled_gemm", "grouped_gemm", "attention_kernel")


def share(seed):
    """The cases for one Triton, chip by chip. Another seed gives other ones."""
    drawn, turns = list(islice(cases.draws(seed), len(CHIPS))), Counter()
    for place, arch in enumerate(CHIPS):
        turn, kinds = seed * len(CHIPS) + place, defaultdict(lambda: defaultdict(list))
        for case in cases.defaults(arch):
            kinds[case.kernel, type(SCHEMES.get(case.scheme))][case.scheme].append(case)
        for index, (kind, by_scheme) in enumerate(kinds.items()):
            defaults = list(by_scheme.values())[(turns[kind] + seed) % len(by_scheme)]
            case = defaults[(2 * turn + index) % len(defaults)]
            turns[kind] += 1
            yield pytest.param(case, id=f"{arch}-{case.kernel}-{case.scheme}")
        variants = cases.variants(arch)
        yield pytest.param(variants[(turn + seed) % len(variants)], id=f"{arch}-variant")
        yield from (pytest.param(case, id=f"{arch}-drawn") for case in drawn if case.arch == arch)


def check(runtime, case):
    """A default must also run the binaries that the real layer gets, and reach their atomics."""
    from tuner.kernels.runtime import binaries, launcher

    cases.check(runtime, case)
    if not (case.is_default and case.layer):
        return
    tunable, target = registry.find(case.kernel), Target(case.arch, CHIPS[case.arch])
    call = tunable.with_outputs(tunable.example(tunable.shape(case.layer), target))
    if case.fields.get("head_dim") == 512:  # tuning shares its keys and values; the case does not
        call.options["v_in_k"] = False
    real = binaries.specializations(tunable.plan(call, case.config, target), call, target)
    main = {(each.signature, None) for each in real if each.launch.kernel.__name__ in MAIN_KERNELS}
    assert main and main <= launcher._loaded.keys()
    if case.config.get("split") or case.config.get("split_k", 1) > 1:
        assert any("_atomic_add" in name for name in runtime.executed)


def triton_version(runtime):
    import triton

    return triton.__version__


def test_the_chips_share_out_every_scheme():
    defaults = [case for (case,), *_ in share(0) if case.is_default]
    for kernel in ("linear", "moe"):
        assert {case.scheme for case in defaults if case.kernel == kernel} == set(SCHEMES)


@pytest.mark.parametrize("case", list(share(0)))
def test_a_call_matches_its_reference(card, case):
    card.call(case.arch, check, case, seed=0)


@pytest.mark.parametrize("case", list(share(1))[::2])
def test_a_call_matches_its_reference_on_triton_3_8(card_on_triton38, case):
    assert card_on_triton38.call(case.arch, triton_version).startswith("3.8.")
    card_on_triton38.call(case.arch, check, case, seed=1)


def check_shared(runtime, case):
    cases.check(runtime, case)
    return any("_atomic_add" in name for name in runtime.executed)


@pytest.mark.parametrize(
    ("arch", "path"), [("gfx942", "streams"), ("gfx950", "tail_n"), ("gfx1201", "quantizes")]
)
def test_the_draws_reach_each_path_of_linear(card, arch, path):
    drawn = (case for case in islice(cases.draws(0, [arch]), 3000) if case.kernel == "linear")
    case = next(case for case in drawn if getattr(Tiles.read(case.config), path))
    assert card.call(arch, check_shared, case) == (case.config["split_k"] > 1)


def attend_at_the_end_of_a_large_cache(runtime, case):
    """Whether the output and the binary are those of a small cache. Unused pages take no memory."""
    inputs = cases.inputs_of(case) | {"config": case.config}
    small = kernels.flash_attn_varlen_func(**inputs)
    first_page = 2**31 // inputs["k"].stride(0)
    for name in "kv":
        used = inputs[name]
        cache = used.new_empty_strided((first_page + len(used), *used.shape[1:]), used.stride())
        cache[first_page:], inputs[name] = used, cache
    inputs["block_table"] += first_page
    large = kernels.flash_attn_varlen_func(**inputs)
    return torch.equal(small, large), runtime.launched[0] is runtime.launched[1]


@pytest.mark.parametrize("arch", ["gfx942", "gfx1151"])
def test_a_cache_over_4_gib_gets_the_binary_and_the_result_of_a_small_one(card, arch):
    decode = next(case for case in cases.defaults(arch) if case.kernel == "attention")
    assert card.call(arch, attend_at_the_end_of_a_large_cache, decode) == (True, True)


FP8_DOT = {"m": 16, "n": 64, "k": 128, "quant": "fp8_channel"}
HEAD_80 = {"seqs": 1, "q_len": 20, "kv_len": 40, "heads": 1, "kv_heads": 1, "head_dim": 80}


@pytest.mark.parametrize(
    ("kernel", "fields", "tile"),
    [("linear", FP8_DOT, {"block_k": 32}), ("attention", HEAD_80, {})],
)
def test_kpack_gives_way_where_a_dot_is_one_mfma_deep(card, kernel, fields, tile):
    config = Config(block_m=32, block_n=32, num_warps=2, matrix_instr_nonkdim=16, kpack=2, **tile)
    card.call("gfx942", check, cases.Case("gfx942", kernel, fields | {"dtype": "bf16"}, config))


def test_a_binary_that_lacks_a_wait_for_lds_is_refused(card):
    """LLVM drops it on the back edge of this persistent loop."""
    sizes = {"m": 16, "experts": 3, "n": 144, "k": 272, "top_k": 2, "dtype": "bf16"}
    config = tiles(block_m=32, swap=True, down_n=128, down_warps=8, down_resident=4, down_stages=2)
    case = cases.Case("gfx1100", "moe", sizes | {"quant": "fp8_block"}, Config(config))
    with pytest.raises(TunerError, match="store to LDS in flight"):
        card.call(case.arch, check, case)
