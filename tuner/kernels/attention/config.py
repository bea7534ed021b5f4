"""What a Triton config of attention holds, the rules that it must obey, and tiles that fit."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from tuner.core.dtypes import nbytes
from tuner.core.errors import BadInput, quoted
from tuner.core.fields import Shape, next_power_of_two
from tuner.core.space import TRITON, Config
from tuner.core.target import Target
from tuner.kernels.runtime.options import TritonConfig, vendor_defaults

PORTABLE, SPECIALIZED = "portable", "specialized"
CONSUMER_ROWS = 64  # of a consumer warpgroup in the specialized schedule: wgmma's M
MIN_TILE = 16  # the matrix units take nothing smaller
SHORT_ROWS = 32  # a tile of up to this many rows is memory-bound


class _Limits(NamedTuple):
    """What a kind of chip allows the portable kernel without tuning."""

    block_bytes: int  # of one block of keys and values
    stages: tuple[int, ...]  # the first that fits shared memory is taken
    tall_block_n: int = 64  # the most keys beside more than SHORT_ROWS
    eight_warp_rows: int = 256  # from this many rows on, four 32-wide waves are too few


_NVIDIA = _Limits(3 * 2**14, (3, 2))
_AMD = _Limits(3 * 2**13, (2,))
_RDNA = _AMD._replace(tall_block_n=MIN_TILE, eight_warp_rows=128)  # larger tiles would spill
_LIMITS = {"nvidia": _NVIDIA, "amd": _AMD, "cpu": _NVIDIA._replace(stages=(2,))}


def slices(dim: int) -> tuple[int, int]:
    """Two powers of two that cover `dim`. The second is zero where one does as well."""
    whole = max(next_power_of_two(dim), MIN_TILE)
    rest = max(next_power_of_two(dim - whole // 2), MIN_TILE)
    return (whole // 2, rest) if rest < whole // 2 else (whole, 0)


def group_of(shape: Shape) -> int:
    group: int = shape["heads"] // shape["kv_heads"]
    return group


def is_latent(shape: Shape) -> bool:
    """Whether this is MLA's cache, where the values are the first columns of the keys."""
    return bool(shape["head_dim"] > 256 and slices(shape["head_dim"])[0] == shape["v_dim"])


def key_bytes(shape: Shape) -> int:
    """What one key and its value take in a tile."""
    columns = sum(slices(shape["head_dim"])) + (not is_latent(shape)) * sum(slices(shape["v_dim"]))
    return columns * nbytes(shape["kv_dtype"])


def can_specialize(shape: Shape, target: Target) -> bool:
    return bool(
        target.chip.matrix == "wgmma"
        and shape["kv_dtype"] in ("bf16", "fp16")
        and all(shape[dim] % 8 == 0 and shape[dim] <= 256 for dim in ("head_dim", "v_dim"))
    )


@dataclass(frozen=True, kw_only=True)
class Tiles(TritonConfig):
    """`split` is how many programs per compute unit split-KV aims at; 0 never splits.

    In a mixed batch, `decode_split` sends the decodes to a second launch with short tiles, and is
    that launch's `split`. With 0 they share the launch of the tall tiles.
    """

    block_m: int
    block_n: int
    split: int = 0
    decode_split: int = 0
    schedule: str = PORTABLE
    num_warps: int = 4
    num_stages: int = 2

    def check(self, shape: Shape, target: Target) -> None:
        self.require("block_n", least=MIN_TILE, most=256, power_of_two=True)
        self.require("split", "decode_split", least=0, most=32)
        self.require("num_stages", least=1, most=8)
        self.require_warps("num_warps", target=target)
        if self.schedule == SPECIALIZED:
            self._check_specialized(shape, target)
            return
        if self.schedule != PORTABLE:
            raise BadInput(
                f"schedule must be {PORTABLE} or {SPECIALIZED}, not {quoted(self.schedule)}"
            )
        self.require("block_m", least=MIN_TILE, most=256, power_of_two=True)
        widest = max(slices(shape["head_dim"])) * nbytes(shape["kv_dtype"])
        if self.block_n * widest > target.chip.shared_bytes and target.vendor != "cpu":
            raise BadInput(f"one block of keys overflows shared memory on {target.arch}")
        pipelined = target.vendor == "nvidia" and self.num_stages > 1
        if pipelined and self.shared_bytes(shape, target) > target.chip.shared_bytes:
            raise BadInput(f"these stages overflow shared memory on {target.arch}")

    def _check_specialized(self, shape: Shape, target: Target) -> None:
        if not can_specialize(shape, target):
            raise BadInput(
                f"the {SPECIALIZED} schedule needs sm_90, 16-bit keys, and head sizes that are "
                "multiples of 8 up to 256"
            )
        if self.block_m not in (64, 128, 192) or self.block_n < 32 or self.num_stages < 2:
            raise BadInput(
                f"the {SPECIALIZED} schedule needs block_m 64, 128 or 192, block_n from 32 "
                "and two stages or more"
            )
        if self.shared_bytes(shape, target) > target.chip.shared_bytes:
            raise BadInput(f"these tiles overflow shared memory on {target.arch}")

    def shared_bytes(self, shape: Shape, target: Target) -> int:
        """An estimate: only compiling tells."""
        if self.schedule == SPECIALIZED:
            return self._ring_bytes(shape, self.q_stages(shape, target))
        size = nbytes(shape["dtype"])
        queries = self.block_m * sum(slices(shape["head_dim"])) * size
        block = self.block_n * key_bytes(shape)
        if shape["kv_dtype"] == "fp8":  # widened on its way to the matrix unit
            queries += block * size
        if target.vendor == "amd":
            return max(queries, max(self.num_stages - 1, 1) * block)
        in_place = target.chip.matrix in ("wgmma", "tcgen05") and self.block_m >= 64
        probs = 0 if in_place else self.block_m * self.block_n * size
        return queries + probs + max(self.num_stages - (not in_place), 1) * block

    def q_in_registers(self, shape: Shape) -> bool:
        """Whether a consumer has the registers to keep its queries in."""
        lean = self.block_m == CONSUMER_ROWS or (self.block_m, self.block_n) == (128, 64)
        return lean and self.live_registers(shape) + sum(slices(shape["head_dim"])) // 4 <= 192

    def live_registers(self, shape: Shape) -> int:
        """Of a consumer's thread: accumulator, scores, and the previous block's probabilities."""
        return sum(slices(shape["v_dim"])) // 2 + self.block_n * 3 // 4

    def q_stages(self, shape: Shape, target: Target) -> int:
        fits = self._ring_bytes(shape, 2) <= target.chip.shared_bytes
        return 2 if fits and not self.q_in_registers(shape) else 1

    def registers(self, shape: Shape, target: Target) -> tuple[int, int]:
        """For a consumer's thread, and on average with the producer's.

        Where two programs fit one SM, a dependent launch is resident before this one ends.
        """
        if self.block_m > CONSUMER_ROWS:
            return (216, 168) if self.block_m == 128 else (152, 128)
        held = self.q_in_registers(shape) * sum(slices(shape["head_dim"])) // 4
        small = 2 * self.shared_bytes(shape, target) + 1024 <= target.chip.shared_bytes
        return (184, 128) if small and self.live_registers(shape) + held <= 160 else (240, 168)

    def _ring_bytes(self, shape: Shape, q_stages: int) -> int:
        queries = q_stages * self.block_m * sum(slices(shape["head_dim"])) * 2
        staged = min(slices(shape["v_dim"])[0], 64) * 2 if self.block_m > CONSUMER_ROWS else 0
        blocks = self.num_stages * self.block_n * key_bytes(shape)
        return queries + blocks + self.block_m * staged + 1024


def make_config(target: Target, block_m: int, block_n: int, **others: Any) -> Config:
    plain = {"split": 0, "decode_split": 0, "schedule": PORTABLE, "num_warps": 4, "num_stages": 2}
    blocks = {"block_m": block_m, "block_n": block_n}
    return Config({"backend": TRITON, **blocks, **plain, **vendor_defaults(target), **others})


def fitted_config(shape: Shape, target: Target, rows: int) -> Config:
    """The largest usual portable tile, of at most `rows`, that fits registers and shared memory."""
    limits = _RDNA if target.chip.matrix == "wmma" else _LIMITS[target.vendor]
    widest = max(sum(slices(shape["head_dim"])), sum(slices(shape["v_dim"])))
    columns = widest * nbytes(shape["dtype"]) // 2  # of 16 bits
    block_m = min(rows, 128 if columns <= 128 else 64 if columns <= 256 else MIN_TILE)
    block_n = min(next_power_of_two(limits.block_bytes // key_bytes(shape) + 1) // 2, 128)
    if block_m > SHORT_ROWS:
        block_n = min(block_n, limits.tall_block_n)
    heavy = block_m * columns > 64 * 128 or block_m >= limits.eight_warp_rows
    warps = 8 if heavy and target.chip.wave == 32 else 4
    config = make_config(target, block_m, max(block_n, MIN_TILE), num_warps=warps)
    for stages in limits.stages:
        config = config.but(num_stages=stages)
        if Tiles.read(config).shared_bytes(shape, target) <= target.chip.shared_bytes * 7 // 8:
            return config
    return config.but(num_stages=1)


def decode_tiles(shape: Shape, target: Target, split: int) -> Tiles:
    """For the second launch of a mixed batch."""
    rows = max(next_power_of_two(group_of(shape)), MIN_TILE)
    return Tiles.read(fitted_config(shape, target, rows).but(split=split))
