"""How 4-bit checkpoints store a matrix [n, k], and the way from there to `pack_weights`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from tuner import client
from tuner.core.errors import BadInput
from tuner.kernels.quant.api import PackedWeights, pack_weights
from tuner.models.quantization import int4_group, int4_scheme

_IN_ORDER = tuple(range(8))
_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)


class Stored(NamedTuple):
    """A tensor of a checkpoint. One element stands for `rows` by `columns` weights."""

    name: str
    dtype: torch.dtype | None  # None for that of the activations
    rows: int = 1
    columns: int | None = None  # None for a whole row

    def shape(self, n: int, k: int) -> tuple[int, int]:
        return n // self.rows, k // self.columns if self.columns else 1


@dataclass(frozen=True)
class Format:
    scheme: str
    codes: Stored
    scales: Stored
    zeros: Stored | None = None
    global_scale: str | None = None
    unused: tuple[str, ...] = ()  # tensors that a checkpoint may have, and the kernel does without
    is_transposed: bool = False  # stored as [k, n]
    nibbles: tuple[int, ...] = _IN_ORDER  # where each of eight rows lies in a word that packs rows
    divides_by_global_scale: bool = False
    repeats: int = 1  # of each stored scale and zero point, where its group is served in parts

    @property
    def tensors(self) -> list[Stored]:
        return [self.codes, self.scales, *filter(None, [self.zeros])]

    @property
    def quant(self) -> str:
        """As a shape names it, once it is `for_rows`."""
        return int4_scheme(self.scales.columns or 0).name if self.scheme == "int4" else self.scheme

    def for_rows(self, *lengths: int) -> "Format":
        """As served for rows of these lengths, which tensor parallelism may cut inside a group."""
        group = self.scales.columns
        served = int4_group(group, *lengths) if group and self.scheme == "int4" else group
        step = served or self.codes.columns or 1
        if (group and not served) or any(k % step for k in lengths):
            sizes = " and ".join(map(str, lengths))
            raise BadInput(f"groups of {group or step} do not fit rows of {sizes} weights")
        if not group or not served:
            return self
        return replace(
            self, scales=self.scales._replace(columns=served), repeats=group // served,
            zeros=self.zeros and self.zeros._replace(columns=served),
        )  # fmt: skip

    def pack(self, take: Callable[[str], Tensor], widths: list[int]) -> PackedWeights:
        """`take` gives a tensor away, so that each is freed once converted.

        `widths` are the rows of the projections that are fused in the matrix.
        """

        def by_rows(stored: Stored) -> Tensor:
            tensor = take(stored.name)
            return tensor.mT if self.is_transposed else tensor

        codes, scales = self._codes(by_rows(self.codes)), by_rows(self.scales)
        zeros = self._zeros(by_rows(self.zeros)) if self.zeros else None
        factor = None
        if self.global_scale:
            factors = take(self.global_scale).view(*codes.shape[:-2], len(widths))
            factors = 1 / factors if self.divides_by_global_scale else factors
            factor = _share_global_scale(scales, factors, widths)
        return pack_weights(codes, scales, zeros, self.scheme, factor)

    def _codes(self, stored: Tensor) -> Tensor:
        """As bytes [..., n, k / 2]."""
        if self.codes.rows == 1:
            return stored.contiguous().flatten().view(torch.uint8).view(*stored.shape[:-1], -1)
        *leading, words, k = stored.shape
        codes = stored.new_empty(*leading, words, 8, k // 2, dtype=torch.uint8)
        for row, nibble in enumerate(self.nibbles):
            codes[..., row, :] = _nibble(stored[..., 0::2], nibble)
            codes[..., row, :] |= _nibble(stored[..., 1::2], nibble) << 4
        return codes.flatten(-3, -2)

    def _zeros(self, stored: Tensor) -> Tensor:
        return torch.stack([_nibble(stored, each) for each in self.nibbles], -2).flatten(-3, -2)


def _nibble(words: Tensor, index: int) -> Tensor:
    """From the words' bytes, so that no temporary is as large as the words."""
    return words.unsqueeze(-1).view(torch.uint8)[..., index // 2] >> 4 * (index % 2) & 15


def _share_global_scale(scales: Tensor, factors: Tensor, widths: list[int]) -> Tensor:
    """Fused projections take their largest global scale, and their own `scales` the difference."""
    largest = factors.amax(-1, keepdim=True)
    if (factors != largest).any():
        client.warn_once("fused nvfp4 projections differ in global scale, so scales are rounded")
        ratios = (factors / largest).nan_to_num(1.0).clamp(-1, 1)
        for part, ratio in zip(scales.split(widths, -2), ratios.unbind(-1), strict=True):
            part.copy_(part.float() * ratio[..., None, None])
    return largest[..., 0]


def gptq(group: int | None) -> Format:
    """Symmetric, as vLLM requires, so every zero point is 8."""
    codes, scales = Stored("qweight", torch.int32, 1, 8), Stored("scales", None, 1, group)
    return Format("int4", codes, scales, unused=("qzeros", "g_idx"), is_transposed=True)


def awq(group: int | None) -> Format:
    codes, scales = Stored("qweight", torch.int32, 8, 1), Stored("scales", None, 1, group)
    zeros = Stored("qzeros", torch.int32, 8, group)
    return Format("int4", codes, scales, zeros, is_transposed=True, nibbles=_AWQ_ORDER)


def compressed_int4(group: int | None, is_symmetric: bool) -> Format:
    codes = Stored("weight_packed", torch.int32, 1, 8)
    scales = Stored("weight_scale", None, 1, group)
    zeros = None if is_symmetric else Stored("weight_zero_point", torch.int32, 8, group)
    return Format("int4", codes, scales, zeros, unused=("weight_shape", "weight_g_idx"))


_E2M1, _PACKED_E2M1 = (Stored(name, torch.uint8, 1, 2) for name in ("weight", "weight_packed"))
_E8M0 = Stored("weight_scale", torch.uint8, 1, 32)
_E4M3 = Stored("weight_scale", torch.float8_e4m3fn, 1, 16)

GPT_OSS = Format("mxfp4", _E2M1, _E8M0)
COMPRESSED_MXFP4 = Format("mxfp4", _PACKED_E2M1, _E8M0)
COMPRESSED_NVFP4 = Format(
    "nvfp4", _PACKED_E2M1, _E4M3, global_scale="weight_global_scale",
    unused=("input_global_scale",), divides_by_global_scale=True,
)  # fmt: skip
MODELOPT = Format("nvfp4", _E2M1, _E4M3, global_scale="weight_scale_2", unused=("input_scale",))
