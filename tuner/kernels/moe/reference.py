"""`fused_moe` in plain torch, and inputs to tune it on."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tuner.core.fields import Shape
from tuner.kernels.moe.activations import ACTIVATIONS, Activation
from tuner.kernels.moe.arguments import Options, activation_of
from tuner.kernels.quant.reference import dequantize, quant_of, random_inputs, round_trip, unpack
from tuner.kernels.quant.scheme import stored_scheme
from tuner.kernels.runtime.row_padding import UNQUANTIZED_EXPERTS
from tuner.kernels.runtime.tensors import random_tensor

_SKEW = 0.5  # of the experts' popularity, against the tokens' own scores


def reference(
    x: Tensor, w1: Tensor, w2: Tensor, topk_weights: Tensor, topk_ids: Tensor, **given: Any
) -> Tensor:
    """In float32, one expert at a time. Takes the keywords of `fused_moe`."""
    options = Options()._asdict() | given
    activation, on_input = activation_of(options), options["apply_router_weight_on_input"]
    ids = _local_ids(topk_ids.long(), given.get("expert_map"))

    def project(rows: Tensor, w: Tensor, expert: int, layer: int) -> Tensor:
        scales = given.get(f"w{layer}_scale")
        if packing := given.get(f"w{layer}_packing"):
            return rows.float() @ unpack(w[expert], packing).T
        if scales is None:
            return rows.float() @ w[expert].float().T
        rows = round_trip(
            rows.to(x.dtype), quant_of(w, scales), w.dtype, given.get(f"a{layer}_scale")
        )
        return rows @ dequantize(w[expert], scales[expert]).T

    def biased(rows: Tensor, expert: int, layer: int) -> Tensor:
        bias = given.get(f"w{layer}_bias")
        return rows if bias is None else rows + bias[expert].float()

    out = torch.zeros(x.shape, dtype=torch.float32, device=x.device)
    for expert in ids[(ids >= 0) & (ids < len(w1))].unique().tolist():
        token, slot = torch.where(ids == expert)
        weights = topk_weights[token, slot, None].float()
        first = project(x[token], w1, expert, 1)
        hidden = _activate(biased(first * weights if on_input else first, expert, 1), activation)
        second = biased(project(hidden, w2, expert, 2), expert, 2)
        out.index_add_(0, token, second if on_input else second * weights)
    return out


def _local_ids(ids: Tensor, expert_map: Tensor | None) -> Tensor:
    if expert_map is None:
        return ids
    known = (ids >= 0) & (ids < len(expert_map))
    return functional.pad(expert_map.long(), (0, 1), value=-1)[ids.where(known, -1)]


def _activate(rows: Tensor, activation: Activation) -> Tensor:
    def function(values: Tensor) -> Tensor:
        if activation.function == "silu":
            return values * torch.sigmoid(activation.alpha * values)
        if activation.function == "relu2":
            return values.relu().square()
        return functional.gelu(
            values, approximate="none" if activation.function == "gelu" else "tanh"
        )

    if not activation.gated:
        return function(rows)
    gate, up = (rows[:, ::2], rows[:, 1::2]) if activation.interleaved else rows.chunk(2, 1)
    if (limit := activation.limit) is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return function(gate) * (up + activation.beta)


def inputs(shape: Shape, device: str) -> dict[str, Any]:
    return input_sets(shape, device, 1)[0]


def input_sets(
    shape: Shape, device: str, count: int, draw: Callable[..., dict[str, Any]] = random_inputs
) -> list[dict[str, Any]]:
    """Sets that differ in their tokens and routing. `draw` makes one stack of weights.

    They share their weights if routing alone keeps those cold: that is, if there are more experts
    than all sets together would need.
    """
    shared = _weights(shape, device, draw)
    touched = min(shape["experts"], shape["m"] * shape["top_k"])
    sets_for_each = max(shape["experts"] // touched, 1)
    sets = []
    for index in range(count):
        if index and index % sets_for_each == 0 and not _overflows_caches(shared):
            shared = _weights(shape, device, draw)
        sets.append({**_routed_tokens(shape, device), **shared, "activation": shape["activation"]})
    return sets


def _overflows_caches(weights: dict[str, Any]) -> bool:
    return sum(tensor.nbytes for tensor in weights.values()) >= 2**29


def _weights(shape: Shape, device: str, draw: Callable[..., dict[str, Any]]) -> dict[str, Any]:
    experts, n, k = shape["experts"], shape["n"], shape["k"]
    scheme, parts = stored_scheme(shape), ACTIVATIONS[shape["activation"]].parts
    weights: dict[str, Any] = {}
    for name, rows, columns in (("w1", parts * n, k), ("w2", k, n)):
        weights |= draw(scheme, name, shape["dtype"], experts, rows, columns, device=device)
        if not scheme.is_quantized:
            weights[name] = UNQUANTIZED_EXPERTS.tensor(weights[name])
    return weights


def _routed_tokens(shape: Shape, device: str) -> dict[str, Tensor]:
    """Some experts are more popular than others, as under a real router."""
    m, top_k = shape["m"], shape["top_k"]
    # With more slots than experts, the layer is a rank's share: the other slots go elsewhere.
    choices = max(shape["experts"], top_k)
    scores = torch.randn(m, choices, device=device) + _SKEW * torch.randn(choices, device=device)
    best, ids = scores.topk(top_k)
    return {
        "x": random_tensor(shape["dtype"], m, shape["k"], device=device),
        "topk_weights": best.softmax(-1),
        "topk_ids": ids.where(ids < shape["experts"], -1).int(),
    }
