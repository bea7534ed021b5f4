"""Random 4-bit checkpoints, and a dequantization that shares no code with the product's."""

import torch

from support import moe
from support.kernels import DEVICE, relative_error
from tuner import kernels
from tuner.kernels.moe.tunable import TUNABLE as MOE

# quant, and whether it has zero points
FORMATS = [
    ("int4_g32", True), ("int4_g64", False), ("int4_g128", False), ("int4_g128", True),
    ("int4_channel", True), ("mxfp4", False), ("nvfp4", False),
]  # fmt: skip
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
GROUPS = {"int4_g32": 32, "int4_g64": 64, "int4_g128": 128, "mxfp4": 32, "nvfp4": 16}
_E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]


def checkpoint(quant, has_zeros, *shape, dtype=torch.bfloat16, device=DEVICE):
    """The keywords of `pack_weights`, with uneven scales that keep outputs near 1."""
    *rows, k = shape
    codes = torch.randint(256, (*rows, k // 2), dtype=torch.uint8, device=device)
    groups = k // GROUPS[quant] if quant in GROUPS else 1
    uneven = torch.exp2(3 * torch.rand(*rows, groups, device=device))
    unit, given = 1 / (16 * max(k, 1) ** 0.5), {"codes": codes, "scheme": quant.partition("_")[0]}
    if quant == "mxfp4":
        return given | {"scales": ((uneven * unit).log2() + 127.5).byte()}
    if quant == "nvfp4":
        factor = unit * (0.5 + torch.rand(rows[:-1], device=device))
        return given | {"scales": uneven.to(torch.float8_e4m3fn), "global_scale": factor}
    if has_zeros:
        given["zeros"] = torch.randint(17, uneven.shape, dtype=torch.uint8, device=device)
    signs = torch.randint(2, uneven.shape, device=device) * 2 - 1
    return given | {"scales": (uneven * signs * unit).to(dtype)}


def dequantized(codes, scales, zeros=None, scheme="int4", global_scale=None):
    """In float64."""
    k = torch.arange(2 * codes.shape[-1], device=codes.device)
    nibbles = (codes.long()[..., k // 2] >> 4 * (k % 2)) & 15
    group = k * scales.shape[-1] // max(len(k), 1)
    scales = scales.double()[..., group]
    if scheme == "int4":
        return (nibbles - (8 if zeros is None else zeros.long()[..., group])) * scales
    values = torch.tensor(_E2M1, dtype=torch.float64, device=codes.device)[nibbles]
    if scheme == "mxfp4":
        return values * 2.0 ** (scales - 127)
    return values * scales * torch.as_tensor(global_scale).to(values)[..., None, None]


def weights(*arguments, **keywords):
    """Packed, and what they stand for."""
    given = checkpoint(*arguments, **keywords)
    return kernels.pack_weights(**given), dequantized(**given)


def layer(quant, has_zeros, *arguments, **keywords):
    """A call of `fused_moe` with packed weights, and its twin with float32 ones."""
    call = moe.layer(*arguments, **keywords)
    twin = dict(call)
    for name in ("w1", "w2"):
        call[name], meant = weights(quant, has_zeros, *call[name].shape, dtype=call["x"].dtype)
        twin[name] = meant.float()
    return call, twin


def assert_layer_right(call, twin, config=None):
    out = torch.full_like(call["x"], torch.nan)
    assert kernels.fused_moe(**call, out=out, config=config) is out
    bound = MOE.tolerance(
        {"dtype": "bf16" if out.dtype == torch.bfloat16 else "fp16", "quant": call["w1"].quant}
    )
    wanted = moe.expected(twin)
    assert relative_error(out, wanted) < bound, config
    assert (out - wanted).norm(dim=1).max() < 3 * bound * wanted.norm(dim=1).max(), config
    return out
