"""From a call of `fused_moe` and a config to its launches."""

from tuner.core.dtypes import nbytes
from tuner.core.fields import cdiv
from tuner.core.space import Config
from tuner.core.target import Target
from tuner.kernels.moe.arguments import Layer
from tuner.kernels.moe.config import Stream, Tokenwise, read
from tuner.kernels.moe.plan_tiled import TiledPass
from tuner.kernels.moe.plan_tokenwise import plan_tokenwise
from tuner.kernels.runtime.plan import Call, Plan

MOST_SCRATCH_BYTES = 2**31
MOST_PAIRS = 2**18
_ALIGNED_TOKENS = 16  # so that every pass finds its rows aligned as the first one does


def plan(call: Call, config: Config, target: Target) -> Plan:
    layer, settings = Layer.of(call), read(config)
    if not layer.m:
        return Plan([])
    if isinstance(settings, Tokenwise):
        return plan_tokenwise(call, layer, settings, target)
    size, plans = _tokens_in_a_pass(layer), []
    for first in range(0, layer.m, size):
        tokens = first, min(size, layer.m - first), size
        if isinstance(settings, Stream):  # only Hopper needs Gluon loaded
            from tuner.kernels.moe.plan_streamed import StreamedPass

            plans.append(StreamedPass(call, layer, settings, target, *tokens).plan())
        else:
            plans.append(TiledPass(call, layer, settings, target, *tokens).plan())
    # The first pass is the largest, and the others use its buffers again.
    return Plan([launch for each in plans for launch in each.launches], plans[0].scratch)


def _tokens_in_a_pass(layer: Layer) -> int:
    """Passes of equal size, as few as keep scratch memory within bounds."""
    per_token = layer.top_k * (layer.n + layer.k) * nbytes(layer.dtype)
    if layer.quant != "none":
        per_token += layer.k + layer.top_k * layer.n
    most = min(MOST_SCRATCH_BYTES // per_token, MOST_PAIRS // layer.top_k)
    passes = cdiv(layer.m, max(most - most % _ALIGNED_TOKENS, _ALIGNED_TOKENS))
    if passes == 1:
        return layer.m
    return cdiv(layer.m, passes * _ALIGNED_TOKENS) * _ALIGNED_TOKENS
