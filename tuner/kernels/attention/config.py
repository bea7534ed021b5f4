"""What a Triton config of attention holds, and the rules that it must obey."""

from dataclasses import dataclass

from tuner.core.errors import BadInput
from tuner.core.fields import DTYPE_BYTES, Shape, next_power_of_two
from tuner.core.target import Target
from tuner.kernels.runtime.options import TritonConfig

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
    return columns * DTYPE_BYTES[shape["kv_dtype"]]


@dataclass(frozen=True, kw_only=True)
class Tiles(TritonConfig):
    """`split` is how many programs per compute unit the keys are shared out among; 0 never splits.

    In a mixed batch, `decode_split` sends the decodes to a second launch with short tiles, and is
    that launch's `split`. With 0 they share the tall tiles.
    """

    block_m: int
    block_n: int
    split: int = 0
    decode_split: int = 0
    schedule: str = "portable"
    q_stages: int = 1
    turns: bool = True
    hold_q: bool = False
    num_warps: int = 4
    num_stages: int = 2

    def check(self, shape: Shape, target: Target) -> None:
        self.require("block_n", least=LEAST_TILE, most=256, power_of_two=True)
        self.require("split", "decode_split", least=0, most=32)
        self.require("num_stages", least=1, most=8)
        self.require_warps("num_warps", target=target)
        widest = max(slices(shape["head_dim"])) * DTYPE_BYTES[shape["kv_dtype"]]
        if self.block_n * widest > target.chip.shared_bytes:
            raise BadInput(f"one block of keys overflows shared memory on {target.arch}")
