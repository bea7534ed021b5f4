"""What a Triton config of attention holds, and the rules that it must obey."""

from dataclasses import dataclass

from tuner.core.dtypes import nbytes
from tuner.core.errors import BadInput
from tuner.core.fields import Shape, next_power_of_two
from tuner.core.target import Target
from tuner.kernels.runtime.options import TritonConfig

PORTABLE, SPECIALIZED = "portable", "specialized"
WORKER_ROWS = 64  # of each group of warps in the specialized schedule
LEAST_TILE = 16  # the matrix units take nothing smaller


def slices(dim: int) -> tuple[int, int]:
    """Two powers of two that cover `dim`. The second is zero where one does as well."""
    whole = max(next_power_of_two(dim), LEAST_TILE)
    rest = max(next_power_of_two(dim - whole // 2), LEAST_TILE)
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
    """`split` is how many programs per compute unit the keys are shared out among; 0 never splits.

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
        self.require("block_n", least=LEAST_TILE, most=256, power_of_two=True)
        self.require("split", "decode_split", least=0, most=32)
        self.require("num_stages", least=1, most=8)
        self.require_warps("num_warps", target=target)
        if self.schedule == SPECIALIZED:
            self._check_specialized(shape, target)
            return
        if self.schedule != PORTABLE:
            raise BadInput(f"schedule must be {PORTABLE} or {SPECIALIZED}, not {self.schedule!r}")
        self.require("block_m", least=LEAST_TILE, most=256, power_of_two=True)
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
            return self._ring_bytes(shape, self.query_stages(shape, target))
        size = nbytes(shape["dtype"])
        queries = self.block_m * sum(slices(shape["head_dim"])) * size
        block = self.block_n * key_bytes(shape)
        if shape["kv_dtype"] == "fp8":  # widened on its way to the matrix unit
            queries += block * size
        if target.vendor == "amd":
            return max(queries, max(self.num_stages - 1, 1) * block)
        in_place = target.chip.matrix in ("wgmma", "tcgen05") and self.block_m >= 64
        weights = 0 if in_place else self.block_m * self.block_n * size
        return queries + weights + max(self.num_stages - (not in_place), 1) * block

    def holds_queries(self, shape: Shape) -> bool:
        """Whether a worker of the specialized schedule has registers to keep its queries in."""
        lean = self.block_m == WORKER_ROWS or (self.block_m, self.block_n) == (128, 64)
        return lean and self.busy_registers(shape) + sum(slices(shape["head_dim"])) // 4 <= 192

    def busy_registers(self, shape: Shape) -> int:
        """Of a worker's thread: sums of values, scores, and the last block's weights."""
        return sum(slices(shape["v_dim"])) // 2 + self.block_n * 3 // 4

    def query_stages(self, shape: Shape, target: Target) -> int:
        roomy = self._ring_bytes(shape, 2) <= target.chip.shared_bytes
        return 2 if roomy and not self.holds_queries(shape) else 1

    def registers(self, shape: Shape, target: Target) -> tuple[int, int]:
        """For a thread of a worker, and on average with the loader's.

        Where two programs fit one unit, the next kernel is ready when this one ends.
        """
        if self.block_m > WORKER_ROWS:
            return (216, 168) if self.block_m == 128 else (152, 128)
        held = self.holds_queries(shape) * sum(slices(shape["head_dim"])) // 4
        small = 2 * self.shared_bytes(shape, target) + 1024 <= target.chip.shared_bytes
        return (184, 128) if small and self.busy_registers(shape) + held <= 160 else (240, 168)

    def _ring_bytes(self, shape: Shape, query_stages: int) -> int:
        queries = query_stages * self.block_m * sum(slices(shape["head_dim"])) * 2
        staged = min(slices(shape["v_dim"])[0], 64) * 2 if self.block_m > WORKER_ROWS else 0
        blocks = self.num_stages * self.block_n * key_bytes(shape)
        return queries + blocks + self.block_m * staged + 1024
