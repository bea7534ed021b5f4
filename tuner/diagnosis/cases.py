"""What the self-test checks: each registered kernel's default, in every scheme and dtype."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tuner.core import registry
from tuner.core.dtypes import SHAPE_DTYPES
from tuner.core.errors import BadInput, summary
from tuner.core.fields import Count, Field, Flag, OneOf, Size, shape_text
from tuner.core.key import Key
from tuner.core.space import Config
from tuner.core.target import Target
from tuner.core.tunable import Tunable
from tuner.kernels.quant.scheme import QUANT
from tuner.kernels.runtime.planned import PlannedTunable

_MAX_SMALL_UNITS = 8
_COUNTS, _SIZE = (2, 64), 128  # for a kernel that has no shapes below

# Between them they reach each path that a default takes: split or not, skinny or tiled, and so on.
# The first two of a kernel are run in every scheme, so their sizes are whole groups of scales.
_HEADS = "heads=32 kv_heads=8 head_dim=128"
_EXPERTS = "experts=16 n=384 k=1024 top_k=4"
_SHAPES = {
    "linear": ("m=16 n=1152 k=4096", "m=2048 n=2176 k=1024", "m=128 n=1001 k=523"),
    "moe": (f"m=16 {_EXPERTS}", f"m=1024 {_EXPERTS}", f"m=1 {_EXPERTS}"),
    "attention": (
        f"seqs=8 q_len=1 kv_len=4096 {_HEADS}",
        f"seqs=1 q_len=512 kv_len=2048 {_HEADS}",
        "seqs=4 q_len=128 q_tokens=131 kv_len=2048 heads=12 kv_heads=2 head_dim=64 window=200",
        "seqs=4 q_len=512 kv_len=512 heads=16 kv_heads=16 head_dim=80 page=0 causal=false",
        "seqs=8 q_len=1 kv_len=2048 heads=16 kv_heads=1 head_dim=576",
    ),
}
_SMALL_SHAPES = {
    "linear": ("m=2 n=64 k=1024", "m=64 n=64 k=256", "m=8 n=37 k=75"),
    "moe": ("m=2 experts=2 n=128 k=256 top_k=1", "m=64 experts=2 n=128 k=256 top_k=1"),
    "attention": (
        "seqs=2 q_len=1 kv_len=256 heads=4 kv_heads=1 head_dim=64",
        "seqs=1 q_len=32 kv_len=256 heads=2 kv_heads=1 head_dim=64",
        "seqs=1 q_len=32 kv_len=256 heads=1 kv_heads=1 head_dim=80 page=0 causal=false window=50",
    ),
}


class Case(NamedTuple):
    kernel: str
    name: str  # a shape, as the command line takes it
    key: Key | None = None
    config: Config | None = None
    skipped: str | None = None  # why the kernel is not meant to run this here
    failure: str | None = None  # why it could not even be set up


def is_small(target: Target) -> bool:
    """The interpreter, or a chip so small that a model's shapes would take it minutes."""
    return target.units <= _MAX_SMALL_UNITS


def cases_for(target: Target, kernels: Sequence[str]) -> list[Case]:
    found: dict[Key | str, Case] = {}
    for kernel in kernels:
        try:
            for case in _cases(registry.find(kernel), target):
                found.setdefault(case.key or case.name, case)
        except Exception as error:  # it may be anyone's
            found[kernel] = Case(kernel, kernel, failure=summary(error))
    return list(found.values())


def _cases(tunable: Tunable, target: Target) -> Iterator[Case]:
    if tunable.has_own_incumbent:  # an engine's kernel: its default is never served
        return
    for place, plain in enumerate(_plain_fields(tunable, target)):
        yield _case(tunable, plain, target)
        for field in _varied_fields(tunable) if place < 2 else ():
            for word in field.words:
                case = _case(tunable, {**plain, field.name: word}, target)
                if case.key or field.name == QUANT.name:  # not all dtypes go together
                    yield case


def _plain_fields(tunable: Tunable, target: Target) -> Iterator[dict[str, Any]]:
    if listed := (_SMALL_SHAPES if is_small(target) else _SHAPES).get(tunable.name):
        for text in listed:
            yield dict(word.split("=") for word in f"{text} dtype=bf16".split())
        return
    for count in _COUNTS:
        fields: dict[str, Any] = {}
        for field in filter(_is_required, tunable.fields):
            if isinstance(field, Size):
                wanted = count if isinstance(field, Count) else _SIZE
                fields[field.name] = min(max(wanted, field.least), field.most)
            elif isinstance(field, OneOf):
                fields[field.name] = field.words[0]
            elif isinstance(field, Flag):
                fields[field.name] = count == _COUNTS[0]
        yield fields


def _varied_fields(tunable: Tunable) -> Iterator[OneOf]:
    """Schemes, dtypes, and words of which none is the usual one.

    From the last, so that a scheme is named as such, and not as the `dtype=fp8` that implies it.
    """
    for field in reversed(tunable.fields):
        if isinstance(field, OneOf) and (
            field.name == QUANT.name or _is_required(field) or set(field.words) <= set(SHAPE_DTYPES)
        ):
            yield field


def _is_required(field: Field) -> bool:
    return field.default is None and not field.derived


def _case(tunable: Tunable, fields: dict[str, Any], target: Target) -> Case:
    case = Case(tunable.name, f"{tunable.name} {shape_text(fields)}")
    try:
        key = Key.of(tunable, tunable.shape(fields), target)
        case = case._replace(key=key)
        if isinstance(tunable, PlannedTunable):
            tunable.check_call(tunable.example(key.bucket, target), target)
    except BadInput as error:
        return case._replace(skipped=str(error))
    config = Config(tunable.default(key.bucket, target))
    return case._replace(config=config, failure=tunable.problem(config, key.bucket, target))
