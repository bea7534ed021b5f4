"""What a Triton config of attention holds, the rules that it must obey, and tiles that fit."""

from dataclasses import dataclass
from typing import Any

from tuner.core.dtypes import nbytes
from tuner.core.errors import BadInput, quoted
from tuner.core.fields import Shape, next_power_of_two
from tuner.core.space import TRITON, Config
from tuner.core.target import Target
from tuner.kernels.runtime.options import TritonConfig, is_rdna, vendor_defaults

PORTABLE, SPECIALIZED = "portable", "specialized"
CONSUMER_ROWS = 64  # of a consumer warpgroup in the specialized schedule: wgmma's M
MIN_TILE = 16  # the matrix units take nothing smaller
SHORT_ROWS = 32  # a tile of up to this many rows is memory-bound
_BLOCK_BYTES = 3 * 2**14  # of one block of keys and values in a default, except on AMD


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


def _columns(shape: Shape) -> int:
    """Of the wider head, counted in 16 bits."""
    widest = max(sum(slices(shape["head_dim"])), sum(slices(shape["v_dim"])))
    return widest * nbytes(shape["dtype"]) // 2


def can_specialize(shape: Shape, target: Target) -> bool:
    return bool(
        target.chip.matrix == "wgmma"
        and shape["kv_dtype"] in ("bf16", "fp16")
        and all(shape[dim] % 8 == 0 and shape[dim] <= 256 for dim in ("head_dim", "v_dim"))
    )


def is_hopper_mla(shape: Shape, target: Target) -> bool:
    """A latent head with a rotary part, in 16 bits. Without that part, v is seldom a view of k."""
    is_mla = is_latent(shape) and shape["head_dim"] > shape["v_dim"] and shape["head_dim"] % 8 == 0
    return is_mla and target.chip.matrix == "wgmma" and shape["kv_dtype"] in ("bf16", "fp16")


@dataclass(frozen=True, kw_only=True)
class Tiles(TritonConfig):
    """`split` is how many programs per compute unit split-KV aims at; 0 never splits.

    In a mixed batch, `decode_split` sends the decodes to a second launch with short tiles, and is
    that launch's `split`. With 0 they share the launch of the tall tiles.

    `swap` transposes both dots, `peel` gives the blocks that need no mask a loop of their own, and
    `merge_launch` leaves the reduction of splits to a second launch.
    """

    block_m: int
    block_n: int
    split: int = 0
    decode_split: int = 0
    schedule: str = PORTABLE
    swap: bool = False
    peel: bool = False
    merge_launch: bool = False
    num_warps: int = 4
    num_stages: int = 2

    @property
    def merges_in_place(self) -> bool:
        return bool(self.split) and not self.merge_launch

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
        if is_hopper_mla(shape, target):
            if self.block_m != CONSUMER_ROWS or self.block_n > 64 or self.merges_in_place:
                raise BadInput(
                    f"on MLA's cache, the {SPECIALIZED} schedule needs block_m 64, block_n up to "
                    "64, and merge_launch with split"
                )
        elif not can_specialize(shape, target):
            raise BadInput(
                f"the {SPECIALIZED} schedule needs sm_90, 16-bit keys, and head sizes that are "
                "multiples of 8: up to 256, or MLA's"
            )
        if self.block_m not in (64, 128, 192) or self.block_n < 32 or self.num_stages < 2:
            raise BadInput(
                f"the {SPECIALIZED} schedule needs block_m 64, 128 or 192, block_n from 32 "
                "and two stages or more"
            )
        if self.swap or self.peel:
            raise BadInput(f"swap and peel are for the {PORTABLE} schedule")
        if self.shared_bytes(shape, target) > target.chip.shared_bytes:
            raise BadInput(f"these tiles overflow shared memory on {target.arch}")

    def shared_bytes(self, shape: Shape, target: Target, v_apart: bool = False) -> int:
        """An estimate: only compiling tells. `v_apart`: a latent shape's v is no view of k."""
        if self.schedule == SPECIALIZED:
            return self._ring_bytes(shape, self.q_stages(shape, target))
        size = nbytes(shape["dtype"])
        queries = self.block_m * sum(slices(shape["head_dim"])) * size
        block: int = self.block_n * (key_bytes(shape) + v_apart * shape["v_dim"] * size)
        if shape["kv_dtype"] == "fp8":  # widened on its way to the matrix unit
            queries += block * size
        if block_d := self.block_d(shape, target):
            values = self.block_n * sum(slices(shape["v_dim"]))
            stages = max(self.num_stages - 1, 1)
            return max(values, stages * (self.block_m + self.block_n) * block_d) * size
        if target.vendor == "amd":
            return max(queries, max(self.num_stages - 1, 1) * block)
        height = self.block_n if self.swap else self.block_m
        in_place = target.chip.matrix in ("wgmma", "tcgen05") and height >= 64
        in_registers = (in_place and not self.swap) or self.chains_mma(shape, target)
        probs = 0 if in_registers else self.block_m * self.block_n * size
        return queries + probs + max(self.num_stages - (not in_place), 1) * block

    def v_slices(self, shape: Shape, target: Target) -> tuple[int, int]:
        """Halves, where that is what `chains_mma` takes."""
        whole = slices(shape["v_dim"])
        halves = self.peel and target.chip.matrix == "mma" and whole == (2 * self.block_m, 0)
        return (self.block_m, self.block_m) if halves else whole

    def chains_mma(self, shape: Shape, target: Target) -> bool:
        """Whether each warp has its own rows in both dots, so that P stays in its registers.

        With mma.sync, that takes no branch between the dots, and no result wider than tall.
        """
        widest = max(self.block_n, self.v_slices(shape, target)[0], MIN_TILE * self.num_warps)
        return (
            target.chip.matrix == "mma" and self.peel and not self.swap and widest <= self.block_m
        )

    def block_d(self, shape: Shape, target: Target) -> int:
        """The columns of the head in each step of Q·K, or 0 if the queries stay in registers.

        On RDNA a wide head would spill them. And Triton divides the keys among waves, as a short
        tile needs, only if the dot is in a loop of its own: hence two steps at least.
        """
        is_fp32 = shape["dtype"] == "fp32"  # multiplied without the matrix unit
        if is_rdna(target) and (is_fp32 or _columns(shape) > 128 or self.block_m <= SHORT_ROWS):
            half = next_power_of_two(shape["head_dim"]) // 2
            return MIN_TILE if is_fp32 else max(min(half, 64), MIN_TILE)
        return 0

    def q_in_registers(self, shape: Shape) -> bool:
        """Whether a consumer has the registers to keep its queries in."""
        lean = self.block_m == CONSUMER_ROWS or (self.block_m, self.block_n) == (128, 64)
        lean &= not is_latent(shape)
        return lean and self.live_registers(shape) + sum(slices(shape["head_dim"])) // 4 <= 192

    def live_registers(self, shape: Shape) -> int:
        """Of a consumer's thread: accumulator, scores, and the previous block's probabilities."""
        return sum(slices(shape["v_dim"])) // (4 if is_latent(shape) else 2) + self.block_n * 3 // 4

    def q_stages(self, shape: Shape, target: Target) -> int:
        fits = self._ring_bytes(shape, 2) <= target.chip.shared_bytes
        return 2 if fits and not self.q_in_registers(shape) else 1

    def registers(self, shape: Shape, target: Target) -> tuple[int, int]:
        """For a consumer's thread, and on average with the producer's.

        Where two programs fit one SM, a dependent launch is resident before this one ends.
        """
        if is_latent(shape):
            return 216, 168
        if self.block_m > CONSUMER_ROWS:
            consumer, average = (216, 168) if self.block_m == 128 else (152, 128)
            # With both schedulers the producer's loop spills, unless the consumers can spare some.
            spares = bool(self.split) and self.live_registers(shape) + 44 <= consumer
            return consumer - 8 * spares, average
        held = self.q_in_registers(shape) * sum(slices(shape["head_dim"])) // 4
        small = 2 * self.shared_bytes(shape, target) + 1024 <= target.chip.shared_bytes
        return (184, 128) if small and self.live_registers(shape) + held <= 160 else (240, 168)

    def _ring_bytes(self, shape: Shape, q_stages: int) -> int:
        queries = q_stages * self.block_m * sum(slices(shape["head_dim"])) * 2
        staged = min(slices(shape["v_dim"])[0], 64) * 2 if self.block_m > CONSUMER_ROWS else 0
        blocks = self.num_stages * self.block_n * key_bytes(shape)
        handed_over = (2 * self.block_n + 12) * is_latent(shape)
        return queries + blocks + self.block_m * (staged + handed_over) + 1024


def make_config(target: Target, block_m: int, block_n: int, **others: Any) -> Config:
    plain = {"split": 0, "decode_split": 0, "schedule": PORTABLE, "num_warps": 4, "num_stages": 2}
    blocks = {"block_m": block_m, "block_n": block_n}
    return Config({"backend": TRITON, **blocks, **plain, **vendor_defaults(target), **others})


def fitted_config(shape: Shape, target: Target, rows: int) -> Config:
    """The largest usual portable tile, of at most `rows`, that fits registers and shared memory."""
    columns = _columns(shape)
    wide_rows = 32 if target.vendor == "amd" and columns <= 576 else MIN_TILE
    block_m = min(rows, 128 if columns <= 128 else 64 if columns <= 256 else wide_rows)
    if is_rdna(target):
        config = _rdna_config(shape, target, block_m)
    elif target.vendor == "amd":
        config = _cdna_config(shape, target, block_m)
    else:
        block_n = next_power_of_two(_BLOCK_BYTES // key_bytes(shape) + 1) // 2
        block_n = max(min(block_n, 64 if block_m > SHORT_ROWS else 128), MIN_TILE)
        warps, stages = 8 if block_m * columns > 64 * 128 else 4, 2 + (target.vendor == "nvidia")
        config = make_config(target, block_m, block_n, num_warps=warps, num_stages=stages)
    for stages in range(config["num_stages"], 1, -1):
        config = config.but(num_stages=stages)
        if Tiles.read(config).shared_bytes(shape, target) <= target.chip.shared_bytes * 7 // 8:
            return config
    return config.but(num_stages=1)


def _cdna_config(shape: Shape, target: Target, block_m: int) -> Config:
    """Sized for 256 registers, so that two waves share a SIMD.

    Triton divides Q·K among waves by rows only, so waves beyond the rows would repeat it. They
    are added only where one wave cannot hold the head.
    """
    columns = next_power_of_two(_columns(shape))
    warps = min(max(block_m // MIN_TILE, columns // 128), 4)
    block_n = max(min(2048 * min(warps, 2) // columns, 64), MIN_TILE)
    vendor = vendor_defaults(
        target,
        waves_per_eu=2 if columns <= 256 else 0,
        matrix_instr_nonkdim=32 if block_m == 32 * warps else 16,
    )
    return make_config(target, block_m, block_n, num_warps=warps, **vendor)


def _rdna_config(shape: Shape, target: Target, block_m: int) -> Config:
    """As far as registers allow, each wave gets its own 16 x 16 scores."""
    columns = _columns(shape)
    if shape["dtype"] == "fp32":
        block_m, block_n, warps = min(block_m, 32), MIN_TILE, 8
    elif columns > 256:
        block_n, warps = MIN_TILE, block_m // 4
    elif block_m <= SHORT_ROWS:
        block_n, warps = 1024 // block_m, 4
    else:
        block_n, warps = (MIN_TILE, block_m // MIN_TILE) if columns <= 128 else (32, 8)
    config = make_config(target, block_m, block_n, num_warps=warps)
    # gfx11 holds a WMMA operand twice, so beside resident queries a second stage would spill.
    is_tight = columns > 64 and not target.arch.startswith("gfx12")
    resident = not Tiles.read(config).block_d(shape, target)
    return config.but(num_stages=1) if is_tight and resident else config


def decode_tiles(shape: Shape, target: Target, split: int) -> Tiles:
    """For the second launch of a mixed batch."""
    rows = max(next_power_of_two(group_of(shape)), MIN_TILE)
    return Tiles.read(fitted_config(shape, target, rows).but(split=split))
