"""What a Triton config of `linear` holds, and the rules that it must obey."""

from dataclasses import dataclass

from tuner.core.errors import BadInput, quoted
from tuner.core.fields import Shape
from tuner.core.target import Target
from tuner.kernels.quant.scheme import check_late_scales, scheme_of, tile_bytes, weight_bytes
from tuner.kernels.runtime.options import TritonConfig

SCHEDULES = ("pointers", "descriptors", "persistent")


@dataclass(frozen=True, kw_only=True)
class Tiles(TritonConfig):
    block_m: int
    block_n: int
    block_k: int
    split_k: int = 1
    swap: bool = False
    late_scales: bool = False
    schedule: str = "pointers"
    num_warps: int = 4
    num_stages: int = 2

    @property
    def persistent(self) -> bool:
        return self.schedule == "persistent"

    def stage_bytes(self, shape: Shape, target: Target) -> int:
        return tile_bytes(shape, target, self.block_m, self.block_n, self.block_k)

    def check(self, shape: Shape, target: Target) -> None:
        self.require("block_m", "block_n", least=16, most=256, power_of_two=True)
        self.require("block_k", least=16, most=1024, power_of_two=True)
        self.require("split_k", least=1, most=32)
        self.require("num_stages", least=1, most=16)
        self.require_warps("num_warps", target=target)
        if self.schedule not in SCHEDULES:
            raise BadInput(
                f"schedule must be one of {', '.join(SCHEDULES)}, not {quoted(self.schedule)}"
            )
        if self.stage_bytes(shape, target) > target.chip.shared_bytes:
            raise BadInput(f"one stage of these tiles overflows shared memory on {target.arch}")
        scheme = scheme_of(shape)
        scheme.check_tile(self.block_n, self.block_k)
        check_late_scales(scheme, self.late_scales, self.swap)
        if self.schedule == "pointers":
            return
        if scheme.is_packed or (self.persistent and scheme.is_quantized):
            raise BadInput(f"the {self.schedule} schedule takes no {scheme.name}")
        if not target.has_tma:
            raise BadInput(f"{target.arch} has no tensor descriptors")
        rows = (shape["k"], shape["n"]) if self.persistent else (shape["k"],)
        if any(not size or weight_bytes(shape, size) % 16 for size in rows):
            raise BadInput("tensor descriptors need rows that are multiples of 16 bytes")
        if self.persistent and (self.swap or self.split_k > 1):
            raise BadInput("the persistent schedule takes neither swap nor split_k")
