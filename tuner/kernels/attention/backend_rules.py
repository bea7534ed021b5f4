"""Which shapes and calls the other backends can serve. Lookups ask, so this needs no torch."""

from functools import cache
from importlib.util import find_spec

from tuner.core.dtypes import nbytes
from tuner.core.errors import BadInput
from tuner.core.fields import Shape
from tuner.core.space import Config
from tuner.core.target import Target
from tuner.kernels.attention.arguments import DESCALES
from tuner.kernels.runtime.plan import Call, Unfit

SDPA, FLASH, VLLM_FLASH = BACKENDS = ("sdpa", "flash_attn", "vllm_flash_attn")

_PACKAGES = {FLASH: "flash_attn", VLLM_FLASH: "vllm"}
_PAGE_MULTIPLES = {FLASH: 256, VLLM_FLASH: 16}
_MAX_PADDED_BYTES = 2**28


def other_configs(shape: Shape, target: Target) -> list[Config]:
    usable = (name for name in BACKENDS if is_installed(name) and not _problem(name, shape, target))
    return [Config(backend=name) for name in usable]


def check_shape(backend: str, shape: Shape, target: Target) -> None:
    if problem := _problem(backend, shape, target):
        raise BadInput(f"the {backend} backend {problem}")


def check_call(backend: str, call: Call, shape: Shape, target: Target) -> None:
    """What the shape does not show. These calls go to a Triton config instead."""
    given, options = call.operands, call.options
    if not is_installed(backend):
        raise Unfit(f"the {backend} backend is not installed")
    unsupported = {"q_v", "s_aux", "alibi_slopes", "lse", *DESCALES} & given.keys()
    unsupported |= {name for name in ("softcap", "num_splits") if options[name]}
    if backend != SDPA:
        unsupported.discard("softcap")
    if unsupported:
        raise Unfit(f"the {backend} backend takes no {min(unsupported)}")
    if backend == SDPA:
        if "seqused_k" in given and _padded_bytes(shape) > _MAX_PADDED_BYTES:
            raise Unfit("the sdpa backend would pad this batch to more than 256 MiB")
        return
    if not all(given[name].tileable for name in ("q", "k", "v", "out")):
        raise Unfit(f"the {backend} backend needs heads that are dense and aligned to 16 bytes")
    indices = ("cu_seqlens_q", "cu_seqlens_k", "seqused_k", "block_table")
    if any((given[n].dtype, given[n].strides[-1]) != ("i32", 1) for n in indices if n in given):
        raise Unfit(f"the {backend} backend needs dense int32 lengths and pages")
    if "seqused_k" in given and "block_table" not in given:
        raise Unfit(f"the {backend} backend takes seqused_k only with a block_table")


def _fits_flash(shape: Shape, target: Target) -> bool:
    """Whether FlashAttention-2, in any of its builds, has a kernel for these heads."""
    return (
        (target.vendor == "amd" or target.capability >= 80)
        and shape["dtype"] != "fp32"
        and shape["head_dim"] == shape["v_dim"] <= 256
        and shape["head_dim"] % 8 == 0
    )


def _problem(backend: str, shape: Shape, target: Target) -> str | None:
    if shape["kv_dtype"] != shape["dtype"]:
        return "takes no fp8"
    if backend == SDPA:
        packed = not shape["page"] and _fits_flash(shape, target)
        if not packed and _padded_bytes(shape) > _MAX_PADDED_BYTES:
            return "would pad this batch to more than 256 MiB"
    elif not _fits_flash(shape, target) or (backend == VLLM_FLASH and target.vendor != "nvidia"):
        return f"has no kernel for these heads on {target.arch}"
    elif shape["page"] % _PAGE_MULTIPLES[backend]:
        return f"needs pages that are multiples of {_PAGE_MULTIPLES[backend]}"
    return None


def _padded_bytes(shape: Shape) -> int:
    """The gathered keys and values, and the mask."""
    columns = shape["kv_heads"] * (shape["head_dim"] + shape["v_dim"])
    rows = shape["q_len"] * shape["heads"] // shape["kv_heads"]
    size: int = shape["seqs"] * shape["kv_len"] * (columns + rows) * nbytes(shape["dtype"])
    return size


@cache
def is_installed(backend: str) -> bool:
    return backend == SDPA or find_spec(_PACKAGES[backend]) is not None
