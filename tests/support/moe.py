"""Random MoE layers, and a reference that shares no code with the product's."""

import math

import torch

from support.kernels import DEVICE, local_target, relative_error
from tuner import kernels
from tuner.kernels.moe.tunable import TUNABLE

TOLERANCE = {torch.bfloat16: 6e-3, torch.float16: 1e-3, torch.float32: 5e-5}
FP8_TOLERANCE = 1.5e-2  # a last bit can round a hidden value to the next fp8


def rand(*shape, dtype=torch.float32, scale=1.0):
    return torch.empty(shape, dtype=dtype, device=DEVICE).normal_(std=scale)


def layer(m, experts, n, k, top_k, dtype=torch.bfloat16, activation="silu", biased=False):
    """The keywords of a call. Tokens choose with replacement, and prefer low experts."""
    rows = n if activation.endswith("_no_mul") else 2 * n
    call = {
        "x": rand(m, k, dtype=dtype),
        "w1": rand(experts, rows, k, dtype=dtype, scale=2 * k**-0.5),
        "w2": rand(experts, k, n, dtype=dtype, scale=n**-0.5),
        "topk_weights": 0.1 + torch.rand(m, top_k, device=DEVICE),
        "topk_ids": (torch.rand(m, top_k, device=DEVICE) ** 2 * experts).int(),
        "activation": activation,
    }
    if biased:
        call["w1_bias"] = rand(experts, rows, dtype=dtype)
        call["w2_bias"] = rand(experts, k, dtype=dtype)
    return call


def fp8_dtype():
    return torch.float8_e4m3fnuz if local_target().chip.fp8 == "fnuz" else torch.float8_e4m3fn


def quantized(call, scheme):
    """The call with fp8 weights, and scales that differ up to fourfold."""
    call = dict(call)
    for name in ("w1", "w2"):
        experts, rows, columns = call[name].shape
        blocks = (math.ceil(rows / 128), math.ceil(columns / 128))
        shape = {"tensor": (), "channel": (rows, 1), "block": blocks}[scheme]
        scales = (0.5 + 1.5 * torch.rand(experts, *shape, device=DEVICE)) / (16 * columns**0.5)
        values = call[name].float() * 16 * columns**0.5
        call[name], call[f"{name}_scale"] = values.clamp(-200, 200).to(fp8_dtype()), scales
    return call


def _weights(call, name, expert):
    values, scales = call[name][expert].float(), call.get(f"{name}_scale")
    if scales is None:
        return values
    scales = scales[expert]
    if scales.ndim == 0 or scales.shape == (len(values), 1):
        return values * scales
    rows, columns = (torch.arange(size, device=DEVICE) // 128 for size in values.shape)
    return values * scales[rows][:, columns]


def _as_multiplied(call, rows, number):
    """Activations, rounded to fp8 and back if the weights are fp8."""
    scales, fixed = call.get(f"w{number}_scale"), call.get(f"a{number}_scale")
    if scales is None:
        return rows.float()
    weights = call[f"w{number}"]
    largest = torch.finfo(weights.dtype).max
    blocked = scales.ndim == 3 and scales.shape[1] == math.ceil(weights.shape[1] / 128)
    pieces = []
    for piece in rows.to(call["x"].dtype).float().split(128 if blocked else rows.shape[1], 1):
        amax = piece.abs().amax(1, keepdim=True).clamp(min=1e-10)
        factor = torch.full_like(amax, largest) / amax if fixed is None else 1 / fixed
        pieces.append((piece * factor).clamp(-largest, largest).to(weights.dtype).float() / factor)
    return torch.cat(pieces, 1)


def _gelu_tanh(z):
    return 0.5 * z * (1 + torch.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3)))


_FUNCTIONS = {
    "silu": lambda z: z / (1 + torch.exp(-z)),
    "gelu": lambda z: 0.5 * z * (1 + torch.erf(z / math.sqrt(2))),
    "gelu_tanh": _gelu_tanh,
    "relu2": lambda z: z.clamp(min=0) ** 2,
}


def _activate(call, z):
    name, half = call.get("activation", "silu"), z.shape[1] // 2
    if name.endswith("_no_mul"):
        return _FUNCTIONS[name.removesuffix("_no_mul")](z)
    gate, up = (z[:, 0::2], z[:, 1::2]) if name == "swigluoai" else (z[:, :half], z[:, half:])
    if not name.startswith("swigluoai"):
        return _FUNCTIONS[name](gate) * up
    limit = call.get("gemm1_clamp_limit", 7.0)
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return gate * torch.sigmoid(call.get("gemm1_alpha", 1.702) * gate) * (up + 1)


def expected(call):
    """Every expert that is in use runs on every token, and a dense matrix of weights mixes them."""
    x, ids, routed = call["x"], call["topk_ids"], call["topk_weights"].float()
    to_local = call["expert_map"].tolist() if "expert_map" in call else range(len(call["w1"]))
    early = call.get("apply_router_weight_on_input", False)
    rows, out = _as_multiplied(call, x, 1), torch.zeros(x.shape, device=DEVICE)
    for name in ids.unique().tolist():
        if not 0 <= name < len(to_local) or (expert := to_local[name]) < 0:
            continue
        first = rows @ _weights(call, "w1", expert).T
        chosen = ids == name
        for slot in chosen.any(0).nonzero().flatten().tolist():
            weight = routed[:, slot, None]
            z = first * weight if early else first
            z = z + call["w1_bias"][expert] if "w1_bias" in call else z
            y = _as_multiplied(call, _activate(call, z), 2) @ _weights(call, "w2", expert).T
            y = y + call["w2_bias"][expert] if "w2_bias" in call else y
            out += torch.where(chosen[:, slot, None], y if early else y * weight, 0)
    return out


def assert_matches(actual, call, wanted=None):
    wanted = expected(call) if wanted is None else wanted
    bound = FP8_TOLERANCE if "w1_scale" in call else TOLERANCE[call["x"].dtype]
    assert actual.dtype == call["x"].dtype
    assert relative_error(actual, wanted) < bound
    if actual.numel():  # one wrong token would vanish in the norm of many
        typical = wanted.norm(dim=1).mean() + wanted.norm(dim=1)
        assert ((actual.float() - wanted).norm(dim=1) <= 3 * bound * typical).all()


def assert_right(call, config=None, wanted=None):
    out = torch.full_like(call["x"], torch.nan)
    assert kernels.fused_moe(**call, out=out, config=config) is out
    assert_matches(out, call, wanted)
    return out


def qwen(m, **changes):
    """The shape of Qwen3-235B's experts at TP4."""
    fields = {"experts": 128, "n": 384, "k": 4096, "top_k": 8, "dtype": "bf16"}
    return TUNABLE.shape({**fields, "m": m, **changes})


def tiles(**changes):
    return {"up_n": 64, "up_k": 64, "down_n": 64, "down_k": 64, **changes}


def tokenwise(path="tokenwise", **changes):
    return {"path": path, "up_n": 32, "up_k": 256, "down_n": 32, "down_k": 256, **changes}


def swapped(**changes):
    return {"path": "swapped", "block_m": 192, **changes}


def streamed(**changes):
    return {"path": "streamed", "block_m": 128, "width": 256, "depth": 64, "stages": 4, **changes}
