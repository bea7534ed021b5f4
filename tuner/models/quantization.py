"""Which of a checkpoint's modules are quantized, and how."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from math import gcd
from typing import Any, NamedTuple

from tuner.kernels.quant.base import QuantScheme
from tuner.kernels.quant.packing import PackedScheme
from tuner.kernels.quant.scheme import (
    BLOCK,
    FP8_BLOCK,
    FP8_CHANNEL,
    FP8_TENSOR,
    MXFP4,
    NVFP4,
    SCHEMES,
    UNQUANTIZED,
)
from tuner.models.config import Section
from tuner.models.patterns import Budget, ModuleList


class Unsupported(NamedTuple):
    """A format that tuner has no kernel for."""

    name: str


Format = QuantScheme | Unsupported
Rule = tuple[str, Format]  # an entry of a list of modules, and their format

_MIN_GROUP, _MAX_GROUP = 32, 128  # of int4
_ACT_ORDER = Unsupported("int4 with act-order")
_EVERY_LINEAR = "Linear"  # as compressed-tensors writes it
_SKIP_LISTS = (
    *("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules", "exclude"),
    "llm_int8_skip_modules",
)
_INTEGER_METHODS = ("awq", "gptq", "awq_marlin", "gptq_marlin", "auto-round", "moe_wna16")
# The methods whose 4-bit layers the plugin for vLLM can take over.
_SERVED_METHODS = ("awq", "gptq", "awq_marlin", "gptq_marlin", "compressed-tensors", "modelopt")
_FP8_GRANULARITIES = {"tensor": FP8_TENSOR, "channel": FP8_CHANNEL}
_MODELOPT_FORMATS: dict[str, Format] = {
    "": UNQUANTIZED,  # only the cache is quantized
    "fp8": FP8_TENSOR,
    "fp8_per_channel_per_token": FP8_CHANNEL,
    "fp8_pb_wo": FP8_BLOCK,
    "nvfp4": NVFP4,
    "w4a16_nvfp4": NVFP4,
    "mxfp4": MXFP4,
}


class Quantization:
    """The first rule that names a module decides. `Linear` stands for all that none names."""

    def __init__(
        self,
        rules: Iterable[Rule] = (),
        has_fp8_cache: bool = False,
        unread: str | None = None,
        has_zero_points: bool = False,
    ) -> None:
        self.has_fp8_cache = has_fp8_cache
        self.has_zero_points = has_zero_points  # in all of its int4 layers
        self.unread = unread  # the method, if vLLM keeps its 4-bit layers whatever is forced
        self._default: Format = UNQUANTIZED
        entries: dict[Format, list[str]] = defaultdict(list)
        for entry, scheme in rules:
            if entry == _EVERY_LINEAR:
                self._default = scheme
            else:
                entries[scheme].append(entry)
        budget = Budget()
        self._lists = {scheme: ModuleList(each, budget) for scheme, each in entries.items()}

    def scheme_of(self, paths: Sequence[str], *, only_if_named: bool = False) -> Format:
        """`paths` are the names under which a checkpoint may hold one layer, or its parts."""
        for scheme, modules in self._lists.items():
            if any(path in modules for path in paths):
                return scheme
        return UNQUANTIZED if only_if_named else self._default


def int4_group(group: int, *lengths: int) -> int | None:
    """The group in which rows of these lengths are served, if any.

    Tensor parallelism may cut a stored group, whose parts then each repeat its scale.
    """
    served = gcd(group, _MAX_GROUP, *lengths)
    return served if served >= _MIN_GROUP else None


def on_rank(scheme: Format, *lengths: int) -> Format:
    """As a rank with rows of these lengths has it."""
    if isinstance(scheme, PackedScheme) and scheme.codes == "int4" and scheme.group:
        return int4_scheme(scheme.group, *lengths)
    return scheme


def int4_scheme(group: int, *lengths: int) -> Format:
    """A group of 0 is a whole row."""
    if not group:
        return SCHEMES["int4_channel"]
    if served := int4_group(group, *lengths):
        return SCHEMES[f"int4_g{served}"]
    return Unsupported(f"int4 in groups of {gcd(group, *lengths)}")


def read_quantization(config: Section, quantize_on_load: bool) -> Quantization:
    text = config.text_model()
    stated = config.section("quantization_config") or text.section("quantization_config")
    if stated is None:
        return Quantization([(_EVERY_LINEAR, FP8_TENSOR)] if quantize_on_load else [])
    method = stated.word("quant_method")
    stated = stated.section("quantization") or stated  # as in hf_quant_config.json
    is_modelopt = method.startswith("modelopt") or "quant_algo" in stated.fields
    rules: list[Rule] = [(entry, UNQUANTIZED) for entry in _skipped(stated)]
    if config.section("quantization_config") is None:  # it is the text model's alone
        rules.append(("visual", UNQUANTIZED))
    if is_modelopt:
        rules += _modelopt_rules(stated)
    elif stated.get("config_groups") or method == "compressed-tensors":
        rules += _compressed_tensors_rules(stated)
    elif method == "quark":
        rules += _quark_rules(stated)
    else:
        usual = "fp4" if text.model_type() == "deepseek_v4" else ""
        if (stated.word("expert_dtype") or text.word("expert_dtype", usual)) == "fp4":
            rules.append(("experts", MXFP4))
        rules += _whole_model_rules(stated, method)
    is_read = is_modelopt or method in _SERVED_METHODS
    is_read |= method == "mxfp4" and text.model_type() == "gpt_oss"
    unread = None if is_read else method or "unnamed"
    return Quantization(rules, _has_fp8_cache(stated), unread, _has_zero_points(stated, method))


def _skipped(stated: Section) -> Iterator[str]:
    for name in _SKIP_LISTS:
        yield from _entries(stated, name)
    if isinstance(overrides := stated.get("dynamic"), dict):  # GPTQModel's
        yield from (f"re:{key[2:]}" for key in overrides if key.startswith("-:"))
    for entry, layer in stated.sections("extra_config").items():  # AutoRound's
        if layer.size("bits", 0) >= 16:
            yield f"re:{entry}" if set(entry) & set("*\\") else entry


def _entries(section: Section, name: str) -> list[str]:
    value = section.get(name)
    return [value] if isinstance(value, str) else [str(entry) for entry in section.items(name)]


def _has_fp8_cache(stated: Section) -> bool:
    """Then vLLM takes `--kv-cache-dtype auto` for fp8."""
    cache = stated.get("kv_cache_scheme") or stated.get("kv_cache_quant_algo")
    if isinstance(cache, dict):
        return (cache.get("type"), cache.get("num_bits")) == ("float", 8)
    return str(cache).lower() == "fp8"


def _has_zero_points(stated: Section, method: str) -> bool:
    """False if only some int4 layers have them: a wasted search costs less than a missing one."""
    if method != "compressed-tensors":
        return method.startswith("awq")
    groups = (group.section("weights") for group in stated.sections("config_groups").values())
    return not any(
        weights.flag("symmetric", True)
        for weights in groups
        if weights and (weights.word("type", "int"), weights.size("num_bits", 8)) == ("int", 4)
    )


def _whole_model_rules(stated: Section, method: str) -> Iterator[Rule]:
    scheme: Format = Unsupported(method or "an unnamed scheme")
    if method == "fp8":
        block = stated.items("weight_block_size")
        scheme = _fp8("block" if block else "tensor", block)
    elif method == "fbgemm_fp8":
        scheme = FP8_CHANNEL
    elif method == "mxfp4":  # vLLM reads it for experts alone
        yield "experts", MXFP4
        return
    elif method in _INTEGER_METHODS:
        scheme = _integers(stated, method)
        for entry, changes in stated.sections("dynamic").items():  # GPTQModel's
            if not entry.startswith("-:"):
                own = _integers(changes.over(stated.fields), method)
                yield from [(f"re:{entry.removeprefix('+:')}", own)] * (own != scheme)
        if "gptq" in method:  # whose tools leave towers alone, and do not say so
            yield "visual", UNQUANTIZED
    yield _EVERY_LINEAR, scheme
    if stated.get("lm_head") is True:
        yield "lm_head", scheme


def _integers(stated: Section, method: str) -> Format:
    if (bits := stated.size("bits", stated.size("w_bit", 4))) != 4:
        return Unsupported(f"int{bits} ({method})")
    group = _group(stated, "group_size", _group(stated, "q_group_size", _MAX_GROUP))
    return _ACT_ORDER if group and stated.flag("desc_act") else int4_scheme(group)


def _group(section: Section, name: str, default: int = 0) -> int:
    """Checkpoints write -1 for a whole row."""
    return 0 if section.get(name) == -1 else section.size(name, default)


def _modelopt_rules(stated: Section) -> Iterator[Rule]:
    def scheme(section: Section) -> Format:
        algorithm = section.word("quant_algo")
        return _MODELOPT_FORMATS.get(algorithm, Unsupported(algorithm))

    if layers := stated.sections("quantized_layers"):
        yield from ((entry, scheme(layer)) for entry, layer in layers.items())
    elif stated.word("quant_algo") in ("", "mixed_precision") and stated.get("config_groups"):
        yield from _compressed_tensors_rules(stated)
    elif "quant_algo" in stated.fields:
        yield _EVERY_LINEAR, scheme(stated)
    else:
        yield _EVERY_LINEAR, Unsupported("a ModelOpt format that the checkpoint does not name")


def _compressed_tensors_rules(stated: Section) -> Iterator[Rule]:
    for group in stated.sections("config_groups").values():
        scheme: Format = UNQUANTIZED
        if weights := group.section("weights"):
            kind = weights.word("type", "int").replace("float", "fp")
            kind += str(weights.size("num_bits", 8))
            scheme = _format(
                "compressed-tensors",
                kind,
                weights.word("strategy", "tensor"),
                weights.items("block_structure"),
                weights.size("group_size", 0) if kind == "fp4" else 0,
                group.section("input_activations") is not None,
            )
            if kind == "int4" and not group.section("input_activations"):
                is_reordered = weights.get("actorder") in ("group", "dynamic", True)
                scheme = _ACT_ORDER if is_reordered else int4_scheme(_group(weights, "group_size"))
        yield from ((entry, scheme) for entry in _entries(group, "targets") or [_EVERY_LINEAR])


def _quark_rules(stated: Section) -> Iterator[Rule]:
    layers = stated.sections("layer_quant_config")
    layers[_EVERY_LINEAR] = stated.section("global_quant_config") or Section({})
    layers |= stated.sections("layer_type_quant_config")
    for entry, layer in layers.items():
        if isinstance(layer.get("weight"), list):  # quantized in stages, such as fp8 and then int4
            yield entry, Unsupported("staged quantization (quark)")
        elif weights := layer.section("weight"):
            kind = weights.word("dtype").removesuffix("_e4m3")
            yield (
                entry,
                _format(
                    "quark",
                    kind,
                    weights.word("qscheme", "tensor").removeprefix("per_"),
                    weights.items("block_size"),
                    weights.size("group_size", 0) if kind == "fp4" else 0,
                    bool(layer.get("input_tensors")),
                ),
            )
        else:
            yield entry, UNQUANTIZED


def _format(
    method: str,
    kind: str,
    granularity: str,
    block: list[Any],
    group_size: int,
    quantizes_activations: bool,
) -> Format:
    if kind == "fp4" and group_size in (16, 32):
        return NVFP4 if group_size == 16 else MXFP4
    if kind != "fp8":
        return Unsupported(f"{kind} ({method})")
    if not quantizes_activations:
        return Unsupported("fp8 with 16-bit activations")
    return _fp8(granularity, block)


def _fp8(granularity: str, block: list[Any]) -> Format:
    if granularity != "block":
        return _FP8_GRANULARITIES.get(
            granularity, Unsupported(f"fp8 with a scale per {granularity}")
        )
    return FP8_BLOCK if block == [BLOCK, BLOCK] else Unsupported(f"fp8 in blocks of {block[:4]}")
