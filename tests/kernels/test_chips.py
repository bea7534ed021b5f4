"""The defaults compile for chips that are not here, on shapes that have failed users elsewhere."""

import pytest
from support.kernels import cross_compile

from tuner import Target
from tuner.core import registry
from tuner.search import Explorer

ARCHS = "gfx90a gfx942 gfx950 gfx1100 gfx1103 gfx1151 gfx1201 sm_80 sm_89 sm_120"

QWEN3_235B_TP4 = {"experts": 128, "n": 384, "k": 4096, "top_k": 8}
DECODE = {"seqs": 8, "q_len": 1, "kv_len": 4096}
PREFILL = {"seqs": 2, "q_len": 2048, "kv_len": 4096}
TWELVE_OVER_TWO = {"heads": 12, "kv_heads": 2, "head_dim": 128}
SMALL = [
    ("linear", {"m": 2, "n": 896, "k": 4864}),
    ("moe", {"m": 1, **QWEN3_235B_TP4}),
    ("attention", {**DECODE, **TWELVE_OVER_TWO}),
    ("attention", {**DECODE, "heads": 20, "kv_heads": 1, "head_dim": 576, "v_dim": 512}),
]
LARGE = [
    ("linear", {"m": 4096, "n": 896, "k": 4864}),
    ("moe", {"m": 4096, **QWEN3_235B_TP4}),
    ("attention", {**PREFILL, **TWELVE_OVER_TWO, "window": 1024}),
    ("attention", {**PREFILL, "heads": 16, "kv_heads": 16, "head_dim": 80, "causal": False}),
]


def compile_defaults(cases, arch):
    requests = [(kernel, {**fields, "dtype": "bf16"}, arch, None) for kernel, fields in cases]
    return zip(cases, cross_compile(requests), strict=True)


@pytest.mark.parametrize("arch", ARCHS.split())
def test_defaults_fit_and_use_the_matrix_unit_in_prefill(arch):
    room = Target.parse(arch, need_units=False).chip.shared_bytes
    for case, binaries in compile_defaults(SMALL + LARGE, arch):
        assert max(binary["shared_bytes"] for binary in binaries) <= room, case
        assert case in SMALL or any(binary["matrix_unit"] for binary in binaries), case
        assert case[0] != "linear" or binaries[0]["spills"] == 0, case


def test_an_architecture_that_the_table_lacks_gets_cautious_defaults_and_a_space():
    target = Target.parse("gfx1152:8")
    assert target.chip.matrix == "none"
    for (kernel, fields), binaries in compile_defaults([LARGE[0], SMALL[1], SMALL[2]], "gfx1152"):
        assert max(binary["shared_bytes"] for binary in binaries) <= 65536
        tunable = registry.find(kernel)
        shape = tunable.bucket(tunable.shape({**fields, "dtype": "bf16"}))
        explorer = Explorer(
            tunable.space(shape, target),
            [],
            lambda c, t=tunable, s=shape: t.allows(c, s, target),
            12,
        )
        while (config := explorer.ask()) is not None:
            explorer.tell(config, 1.0)
        assert len(explorer.ranking()) == 12
