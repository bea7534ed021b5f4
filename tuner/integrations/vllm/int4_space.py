"""The configs of vLLM's Triton kernel for int4 experts: its rules, and the space to search."""

from collections.abc import Iterator
from math import gcd

from tuner.core.fields import Shape, next_power_of_two
from tuner.core.space import Config, Space
from tuner.core.target import Target
from tuner.kernels.runtime.options import vendor_defaults

_STARTS = (  # block_n, block_k, warps
    (64, 32, 4), (128, 128, 4), (16, 64, 2), (64, 64, 4), (128, 64, 4), (32, 128, 8), (128, 32, 8),
)  # fmt: skip
_MAX_BLOCK_K = 256
_MAX_ACCUMULATORS = 128  # for each thread
_MAX_WEIGHTS = {32: 32, 64: 128}  # for each thread in a step, by wave size; as in vLLM's own files


def problem(config: Config, shape: Shape) -> str | None:
    """Without both BLOCK_SIZE_N and BLOCK_SIZE_K, vLLM's launcher chooses them for each GEMM."""
    needed = ["BLOCK_SIZE_M", "GROUP_SIZE_M", "SPLIT_K"]  # it has no default for these
    if "BLOCK_SIZE_N" in config or "BLOCK_SIZE_K" in config:
        needed += ["BLOCK_SIZE_N", "BLOCK_SIZE_K"]
    if any(type(config.get(name)) is not int or config[name] < 1 for name in needed):
        return f"the config needs {', '.join(needed)}"
    if gcd(shape["n"], shape["k"]) % config.get("BLOCK_SIZE_K", 1):
        return "BLOCK_SIZE_K must divide n and k, since the kernel loads weights without a mask"
    return None


def narrowed(space: Space, shape: Shape, rows: int, target: Target) -> Space:
    """`space` is that of vLLM's other MoE kernel. An expert has `rows` on average."""
    axes = {
        **space.axes,
        "BLOCK_SIZE_N": (16, 32, 64, 128, 256),
        "BLOCK_SIZE_K": [k for k in space.axes["BLOCK_SIZE_K"] if k <= _largest_block_k(shape)],
        "SPLIT_K": (1,),
        "num_warps": (1, 2, 4, 8),
        "num_stages": (1, 2, 3),
    }
    return Space(axes, lambda config: _fits(config, target), list(starts(shape, rows, target)))


def starts(shape: Shape, rows: int, target: Target) -> Iterator[Config]:
    block_m = min(max(next_power_of_two(rows), 16), 128)
    for block_n, block_k, warps in _STARTS:
        config = Config(
            BLOCK_SIZE_M=block_m, BLOCK_SIZE_N=block_n,
            BLOCK_SIZE_K=min(block_k, _largest_block_k(shape)), GROUP_SIZE_M=1, SPLIT_K=1,
            num_warps=warps, num_stages=2, **vendor_defaults(target),
        )  # fmt: skip
        if _fits(config, target):
            yield config


def _largest_block_k(shape: Shape) -> int:
    return gcd(shape["n"], shape["k"], _MAX_BLOCK_K)


def _fits(config: Config, target: Target) -> bool:
    """Each weight is widened in float32 with a scale of its own, and staged in 16 bits."""
    m, n, k = (config[f"BLOCK_SIZE_{axis}"] for axis in "MNK")
    threads, buffers = config["num_warps"] * target.chip.wave, max(config["num_stages"] - 1, 1)
    return bool(
        2 * (m * buffers + n) * k <= target.chip.shared_bytes
        and 2 <= m * n // threads <= _MAX_ACCUMULATORS
        and 4 <= n * k // threads <= _MAX_WEIGHTS[target.chip.wave]
    )
