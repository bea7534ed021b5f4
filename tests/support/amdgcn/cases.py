"""Calls of tuner's public functions to check on an emulated card.

Configs are chosen for the layers of real models on the real chip, and run on a small shape.
"""

import random
from itertools import count, product
from typing import NamedTuple

import torch

from support.amdgcn.process import CHIPS, EMULATED_UNITS
from support.kernels import sample_configs
from tuner import Config, Target, kernels
from tuner.core import registry
from tuner.kernels.quant.scheme import SCHEMES
from tuner.worker.verify import Gate, Poison

MAX_SPILLS = 16  # of a default

_FUNCTIONS = {"linear": "linear", "moe": "fused_moe", "attention": "flash_attn_varlen_func"}
_SPLIT_KEYS = 600  # fewer would not be split
_HEADS = (
    *({"heads": 32, "kv_heads": 8, "head_dim": size} for size in (128, 64, 256, 512)),
    {"heads": 16, "kv_heads": 1, "head_dim": 576, "v_dim": 512},
)


class Case(NamedTuple):
    arch: str
    kernel: str
    fields: dict
    config: Config
    keywords: str | None = None  # a key of _KEYWORDS
    is_default: bool = True
    layer: dict | None = None  # the fields of the real layer that the config was chosen for

    @property
    def scheme(self):
        return self.fields.get("quant") or self.fields.get("kv_dtype", "none")

    def __str__(self):
        words = (f"{name}={value}" for name, value in {**self.fields, **self.config}.items())
        return " ".join(filter(None, [self.arch, self.kernel, *words, self.keywords]))


def check(runtime, case):
    """In a CardProcess. Returns the error and the most registers that a launch spilled.

    Raises unless the output passes the gate that a winner must pass, or if a default spills badly.
    """
    tunable, inputs = registry.find(case.kernel), inputs_of(case)
    gate = Gate(tunable.reference(inputs), tunable.tolerance(tunable.shape(case.fields)))
    with Poison():
        output = getattr(kernels, _FUNCTIONS[case.kernel])(**inputs, config=case.config)
    assert runtime.launched, "nothing ran on the emulator"
    error = gate.check(output, f"for {case}")
    spills, name = max((each.spills, each.name) for each in runtime.launched)
    assert spills <= MAX_SPILLS or not case.is_default, f"{name} spills {spills} registers"
    return error, spills


def inputs_of(case):
    torch.manual_seed(0)
    tunable = registry.find(case.kernel)
    shape = tunable.shape(case.fields)
    inputs = tunable.inputs(shape, "cpu")
    if case.kernel == "attention" and case.layer and case.layer["kv_heads"] > shape["kv_heads"]:
        inputs |= {name: _within_cache(inputs[name], case.layer["kv_heads"]) for name in "kv"}
    if case.keywords:
        inputs |= _KEYWORDS[case.keywords](shape, inputs)
    return inputs


def _within_cache(heads, kv_heads):
    """With the strides of the real layer's cache, which are constants of the binary."""
    pages, page, used, size = heads.shape
    cache = torch.full((pages, page, kv_heads, size), torch.nan).to(heads.dtype)
    return cache[:, :, :used].copy_(heads)


class _Layer(NamedTuple):
    kernel: str
    fields: dict  # of a real model
    small: dict  # changes that leave the constants of its GEMMs or its attention as they are
    ragged: dict  # further ones for drawn configs, so that no tile divides the shape

    def bucket(self):
        tunable = registry.find(self.kernel)
        return tunable.bucket(tunable.shape(self.fields))

    def case(self, arch, config, is_default):
        fields = self.fields | self.small | ({} if is_default else self.ragged)
        if config.get("split"):
            fields["kv_len"] = _SPLIT_KEYS
        return Case(arch, self.kernel, fields, config, is_default=is_default, layer=self.fields)


def _layers():
    for quant in SCHEMES:
        types, step = {"quant": quant, "dtype": "bf16"}, getattr(SCHEMES[quant], "group", 0) or 16
        for m, (n, k) in product((3, 24, 48, 4096), ((896, 4864), (28672, 4096))):
            small = {"m": min(m, 150), "n": 272, "k": 768}
            yield _Layer("linear", {"m": m, "n": n, "k": k, **types}, small, {"k": 512 + step})
        for m in (1, 16, 128, 4096):
            fields = {"m": m, "experts": 128, "n": 384, "k": 4096, "top_k": 8, **types}
            small = {"m": min(m, 90), "experts": 3, "n": 384, "k": 256, "top_k": 2}
            yield _Layer("moe", fields, small, {"n": 128 + step, "k": 256 + step})
    for kv_dtype, heads in product(("bf16", "fp8"), _HEADS):
        types = {"kv_dtype": kv_dtype, "dtype": "bf16"}
        fewer = {"heads": 8, "kv_heads": 2} if heads["kv_heads"] > 2 else {}
        for seqs, q_len in ((8, 1), (8, 8), (8, 16), (1, 128), (2, 2048)):
            fields = {"seqs": seqs, "q_len": q_len, "kv_len": 4096, **heads, **types}
            small = {"seqs": 2, "q_len": min(q_len, 40), "kv_len": 150, **fewer}
            yield _Layer("attention", fields, small, {})


def defaults(arch):
    """One case for each distinct default of each kernel, scheme and head size."""
    distinct = {}
    for layer in _layers():
        config = registry.find(layer.kernel).default(layer.bucket(), Target(arch, CHIPS[arch]))
        case = layer.case(arch, config, is_default=True)
        distinct.setdefault((case.kernel, case.scheme, case.fields.get("head_dim"), config), case)
    return list(distinct.values())


def draws(seed, archs=tuple(CHIPS)):
    """Without end: configs from the search's spaces, for the chips and the kernels in turn."""
    for index in count():
        rng = random.Random(f"{seed} {index}")
        turn, place = divmod(index, len(archs))
        arch, kernel = archs[place], list(_FUNCTIONS)[(turn + place) % len(_FUNCTIONS)]
        layer = rng.choice([each for each in _layers() if each.kernel == kernel])
        tunable = registry.find(kernel)
        real, emulated = Target(arch, CHIPS[arch]), Target(arch, EMULATED_UNITS)
        for config in sample_configs(tunable, layer.bucket(), real, count=1, seed=rng.random()):
            case = layer.case(arch, config, is_default=False)
            if tunable.allows(config, tunable.shape(case.fields), emulated):
                yield case


def _like(tensor, *shape):
    return torch.randn(shape).to(tensor.dtype)


_KEYWORDS = {
    "bias": lambda shape, inputs: {"bias": _like(inputs["x"], shape["n"])},
    "expert_biases": lambda shape, inputs: {
        f"{name}_bias": _like(inputs["x"], *inputs[name].shape[:2]) for name in ("w1", "w2")
    },
    "score_terms": lambda shape, inputs: {
        "softcap": 20.0,
        "alibi_slopes": torch.rand(shape["heads"]) / 16,
        "s_aux": _like(inputs["q"], shape["heads"]),
        "return_softmax_lse": True,
    },
}


def variants(arch):
    """Defaults for what the real layers lack: other dtypes, odd sizes and optional arguments."""
    experts = {"experts": 4, "n": 48, "k": 80, "top_k": 2}
    heads = {"heads": 6, "kv_heads": 1, "head_dim": 80, "dtype": "fp16"}
    mixed = {"seqs": 4, "q_len": 20, "q_tokens": 23, "kv_len": 90, "heads": 2, "kv_heads": 2}
    listed = (
        ("linear", {"m": 5, "n": 77, "k": 131, "dtype": "fp16"}, "bias"),
        ("linear", {"m": 16, "n": 64, "k": 80, "dtype": "fp32"}, None),
        ("moe", {"m": 9, **experts, "dtype": "fp16", "activation": "swigluoai"}, "expert_biases"),
        ("moe", {"m": 1100, **experts, "dtype": "bf16", "activation": "gelu"}, None),
        ("attention", {"seqs": 3, "q_len": 2, "kv_len": 200, "window": 70, **heads}, "score_terms"),
        ("attention", {**mixed, "head_dim": 32, "page": 0, "causal": False, "dtype": "bf16"}, None),
    )
    cases = []
    for kernel, fields, keywords in listed:
        tunable = registry.find(kernel)
        config = tunable.default(tunable.bucket(tunable.shape(fields)), Target(arch, CHIPS[arch]))
        cases.append(Case(arch, kernel, fields, config, keywords))
    return cases
