"""`kernels.pack_weights`."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from tuner.core.dtypes import FLOATS
from tuner.core.errors import BadInput, quoted
from tuner.core.fields import cdiv
from tuner.kernels.quant.arguments import parse_packing
from tuner.kernels.quant.packing import SLAB, TOP_EXPONENT, PackedScheme, Packing
from tuner.kernels.quant.scheme import INT4_SCHEMES, MXFP4, NVFP4
from tuner.kernels.runtime.custom_op import is_plain
from tuner.kernels.runtime.tensors import dtype_name, target_of, torch_dtype

_SCHEMES = {"int4": INT4_SCHEMES, "mxfp4": (MXFP4,), "nvfp4": (NVFP4,)}
_SCALE_DTYPES = {"int4": FLOATS, "mxfp4": ("u8",), "nvfp4": ("fp8",)}
_MAX_ZERO = 16  # GPTQ stores a zero point less one
_PIECES = 8  # of the rows, packed in turn, so that temporaries stay well below the layer's size


@dataclass(frozen=True)
class PackedWeights:
    """4-bit weights as `linear` and `fused_moe` read them. What `data` holds may change."""

    data: Tensor
    packing: str

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the weights that it stands for: [..., n, k]."""
        packing = parse_packing(self.packing)
        return (*self.data.shape[:-1], packing.rows, packing.k)

    @property
    def quant(self) -> str:
        return parse_packing(self.packing).scheme.name

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        return self.data.nbytes

    def to(self, device: torch.device | str | int) -> "PackedWeights":
        """Any chip runs it, but it is laid out for the one that it was packed on."""
        return PackedWeights(self.data.to(device=device), self.packing)


def pack_weights(
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    scheme: str = "int4",
    global_scale: Tensor | float | None = None,
) -> PackedWeights:
    """Lay 4-bit weights out for `linear` or `fused_moe`. Call it once, when they are loaded.

    `codes` is uint8 [n, k / 2] or [experts, n, k / 2], with the even k in the low nibble, and
    `scales` is [..., n, k / group]. A weight is

        int4    (code - zero) * scale, where `zeros` is uint8 and shaped as `scales`, or else 8
        mxfp4   e2m1 * 2 ** (scale - 127)
        nvfp4   e2m1 * scale * global_scale, which is one number, or one for each expert
    """
    _check_tensors(codes=codes, scales=scales, zeros=zeros, global_scale=global_scale)
    found = _read_scheme(codes, scales, scheme)
    _check_zeros(zeros, scales, scheme)
    *leading, rows, k = (*codes.shape[:-1], 2 * codes.shape[-1])
    packing = found.packing(
        rows, k, dtype_name(scales.dtype), target_of(codes.device), zeros is not None
    )
    factor = _global_scale(global_scale, scheme, leading, codes.device)
    data = torch.zeros(*leading, packing.words, dtype=torch.int32, device=codes.device)
    if codes.numel():
        shift = _normalizing_shift(scales)
        header, words, own_scales, own_zeros = sections(data, packing)
        header.copy_(factor * _power_of_two(-shift))
        for first in range(0, rows, step := cdiv(rows, _PIECES)):
            piece = slice(first, first + step)
            _interleave(codes[..., piece, :], words[..., piece, :, :], packing)
            shifted = _shifted(scales[..., piece, :], shift[..., None, None])
            _fill_words(shifted, own_scales[..., piece, :, :])
            if zeros is not None:
                _fill_words(zeros[..., piece, :], own_zeros[..., piece, :, :])
    return PackedWeights(data, str(packing))


def sections(data: Tensor, packing: Packing) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Views of the factor and the weights' words [..., n, slabs, 4].

    Then of the scales and the zeros, [..., n, words, groups in a word].
    """
    raw, leading = data.view(torch.uint8), data.shape[:-1]
    header, words, scales, zeros = raw[..., : sum(packing.sizes)].split(list(packing.sizes), -1)

    def by_rows(section: Tensor, dtype: str) -> Tensor:
        count = section.shape[-1] // max(4 * packing.rows, 1)
        by_words = section.view(*leading, count, packing.rows, 4).view(torch_dtype(dtype))
        return by_words.transpose(-2, -3)

    return (
        header.view(torch.float32)[..., 0],
        words.view(torch.int32).view(*leading, packing.slabs, packing.rows, 4).transpose(-2, -3),
        by_rows(scales, packing.scales),
        by_rows(zeros, "u8"),
    )


def _fill_words(values: Tensor, words: Tensor) -> None:
    for place in range(per_word := words.shape[-1]):
        column = values[..., place::per_word]
        words[..., : column.shape[-1], place] = column


def _interleave(codes: Tensor, words: Tensor, packing: Packing) -> None:
    """A byte of `codes` is a pair of weights. Its bits go to their places in `words`, all zero."""
    if spare := -codes.shape[-1] % (SLAB // 2):
        codes = functional.pad(codes, (0, spare))
    runs = codes.unflatten(-1, (-1, 4 // packing.run, 4, packing.run))
    pairs = runs.transpose(-2, -3).flatten(-2).unbind(-1)
    for pair, table in zip(pairs, _placed_bytes(packing.bits, codes.device), strict=True):
        words |= table.index_select(0, pair.int().flatten()).view(pair.shape)


def _placed_bytes(bits: list[list[int]], device: torch.device) -> Tensor:
    """For each pair of a word and each byte, the word that holds just that."""
    values, places = (torch.tensor(each, dtype=torch.int32) for each in (range(256), bits))
    is_set = values[:, None] >> values[:8] & 1
    return (is_set << places[:, None]).sum(-1).to(device, torch.int32)


def _normalizing_shift(scales: Tensor) -> Tensor:
    """For each matrix, the power of two that brings its largest scale to 2^TOP_EXPONENT."""
    if scales.dtype == torch.uint8:
        largest = scales.amax((-2, -1)).int()
        is_finite, exponent = largest < 255, largest - 127
    elif scales.element_size() == 1:  # all of e4m3 is in range already
        largest = (scales.view(torch.uint8) & 0x7F).amax((-2, -1)).int()
        is_finite, exponent = largest < 0x7F, torch.full_like(largest, TOP_EXPONENT)
    else:
        largest = torch.maximum(scales.amax((-2, -1)), -scales.amin((-2, -1))).float()
        is_finite, exponent = largest.isfinite(), largest.frexp().exponent
    if not is_finite.all():
        raise BadInput("scales must be finite, but they hold NaN or infinity")
    return (TOP_EXPONENT - exponent).clamp(max=126)


def _shifted(scales: Tensor, shift: Tensor) -> Tensor:
    if scales.dtype == torch.uint8:
        return (scales + shift).clamp(min=0)
    return scales if scales.element_size() == 1 else scales.float() * _power_of_two(shift)


def _power_of_two(exponent: Tensor) -> Tensor:
    return ((exponent + 127) << 23).view(torch.float32)


def _check_tensors(**given: object) -> None:
    device = getattr(given["codes"], "device", None)
    for name, tensor in given.items():
        is_number = name == "global_scale" and isinstance(tensor, int | float)
        if is_number or (tensor is None and name in ("zeros", "global_scale")):
            continue
        if not isinstance(tensor, Tensor) or not is_plain(tensor):
            raise BadInput(f"{name} must be a dense tensor with data, not {type(tensor).__name__}")
        if tensor.requires_grad and torch.is_grad_enabled():
            raise BadInput(f"{name} requires a gradient, which packed weights lack: detach it")
        if tensor.device != device and name != "global_scale":
            raise BadInput(f"codes is on {device}, but {name} is on {tensor.device}")


def _read_scheme(codes: Tensor, scales: Tensor, scheme: str) -> PackedScheme:
    if not isinstance(scheme, str) or scheme not in _SCHEMES:
        raise BadInput(f"scheme must be one of {', '.join(_SCHEMES)}, not {quoted(scheme)}")
    if codes.dtype != torch.uint8 or codes.ndim not in (2, 3):
        raise _mismatch("codes", "u8 [n, k / 2] or [experts, n, k / 2]", codes)
    *rows, k = (*codes.shape[:-1], 2 * codes.shape[-1])
    if not (fitting := [each for each in _SCHEMES[scheme] if each.divides(k)]):
        group = _SCHEMES[scheme][0].group
        raise BadInput(f"codes hold rows of {k} weights, but {scheme} needs a multiple of {group}")
    for each in fitting:
        is_shaped = scales.shape == each.scale_shape(*rows, k)
        if is_shaped and dtype_name(scales.dtype) in _SCALE_DTYPES[scheme]:
            return each
    shapes = dict.fromkeys(str(list(each.scale_shape(*rows, k))) for each in fitting)
    wanted = f"{' or '.join(_SCALE_DTYPES[scheme])} {' or '.join(shapes)}"
    raise _mismatch("scales", f"{wanted} for {scheme} codes {list(codes.shape)}", scales)


def _check_zeros(zeros: Tensor | None, scales: Tensor, scheme: str) -> None:
    if zeros is None:
        return
    if scheme != "int4":
        raise BadInput(f"zeros go with int4, not with {scheme}")
    if zeros.dtype != torch.uint8 or zeros.shape != scales.shape:
        raise _mismatch("zeros", f"u8 {list(scales.shape)}, as scales", zeros)
    if zeros.numel() and (largest := int(zeros.max())) > _MAX_ZERO:
        raise BadInput(f"zeros must be at most {_MAX_ZERO}, one in each byte, not {largest}")


def _global_scale(
    given: Tensor | float | None, scheme: str, leading: list[int], device: torch.device
) -> Tensor:
    if (given is None) == (scheme == "nvfp4"):
        problem = "is needed for" if given is None else "goes with nvfp4, not with"
        raise BadInput(f"global_scale {problem} {scheme}")
    factor = given if isinstance(given, Tensor) else torch.tensor(1.0 if given is None else given)
    counts = (1, math.prod(leading))
    if factor.numel() not in counts or factor.squeeze().ndim > 1 or factor.is_complex():
        each = f", or one for each of {leading[0]} experts" if leading else ""
        raise _mismatch("global_scale", f"one number{each}", factor)
    return factor.to(device, torch.float32).reshape(() if factor.numel() == 1 else leading)


def _mismatch(name: str, wanted: str, given: Tensor) -> BadInput:
    return BadInput(f"{name} must be {wanted}, not {dtype_name(given.dtype)} {list(given.shape)}")
