"""From a call of `fused_moe` and a config to its launches.

A pair is one token with one of its top_k experts. Pairs are numbered token by token. `up` is the
first GEMM, which makes each pair's hidden vector, and `down` the second.
"""

from dataclasses import replace

from tuner.core.dtypes import nbytes
from tuner.core.fields import cdiv
from tuner.core.space import Config
from tuner.core.target import Target
from tuner.kernels.moe.arguments import Layer
from tuner.kernels.moe.config import Gemv, Specialized, Streamed, Swapped, Tiles, Tokenwise, read
from tuner.kernels.moe.kernel.chunk import Chunk, Rows
from tuner.kernels.moe.kernel.grouped_gemm import plan_grouped
from tuner.kernels.moe.kernel.routing import plan_combine, plan_sort
from tuner.kernels.moe.kernel.tokenwise import plan_tokenwise
from tuner.kernels.runtime.plan import Call, Plan

_MAX_SCRATCH_BYTES = 2**31
_MAX_CHUNK_PAIRS = 2**18
_CHUNK_ALIGNMENT = 16  # tokens, so that all chunks' pointers are aligned alike and share binaries


def plan(call: Call, config: Config, target: Target) -> Plan:
    layer, tiles = Layer.of(call), read(config)
    if not layer.m:
        return Plan([])
    layer = replace(layer, scheme=layer.scheme.on(target))
    # Gluon is experimental, so the portable paths must not depend on importing it.
    if isinstance(tiles, Gemv):
        from tuner.kernels.moe.kernel.gemv import plan_gemv

        return plan_gemv(call, layer, tiles, target)
    if isinstance(tiles, Tokenwise):
        return plan_tokenwise(call, layer, tiles, target)
    size, is_sorted = _chunk_size(layer), tiles.path != "unsorted"
    chunks = [
        Chunk(call, layer, target, tiles.block_m, is_sorted, first, size)
        for first in range(0, layer.m, size)
    ]
    for chunk in chunks:
        _plan_chunk(chunk, tiles)
    # The first chunk is the largest, and the others reuse its buffers.
    return Plan([launch for chunk in chunks for launch in chunk.launches], chunks[0].scratch)


def _chunk_size(layer: Layer) -> int:
    """Tokens in each of the fewest equal chunks that keep scratch memory within bounds."""
    per_token = nbytes(layer.dtype, layer.top_k * (layer.n + layer.k))
    if layer.scheme.quantizes_activations:
        per_token += layer.k + layer.top_k * layer.n
    limit = min(_MAX_SCRATCH_BYTES // per_token, _MAX_CHUNK_PAIRS // layer.top_k)
    chunks = cdiv(layer.m, max(limit - limit % _CHUNK_ALIGNMENT, _CHUNK_ALIGNMENT))
    if chunks == 1:
        return layer.m
    return cdiv(layer.m, chunks * _CHUNK_ALIGNMENT) * _CHUNK_ALIGNMENT


def _plan_chunk(chunk: Chunk, tiles: Tiles | Streamed | Swapped | Specialized) -> None:
    plan_sort(chunk, clears_progress=not isinstance(tiles, Tiles))
    matrix = chunk.call.operands["x"]._replace(shape=(chunk.tokens, chunk.layer.k))
    x = Rows(chunk.pointer("x"), matrix)
    if chunk.layer.scheme.quantizes_activations:
        x = chunk.quantize(x, "x8", "a1_scale", is_sorted=False)
    if isinstance(tiles, Streamed):
        from tuner.kernels.moe.kernel.hopper import plan_streamed

        plan_combine(chunk, plan_streamed(chunk, tiles, x))
    elif isinstance(tiles, Swapped):
        from tuner.kernels.moe.kernel.hopper.dense import plan_swapped

        plan_combine(chunk, plan_swapped(chunk, tiles, x))
    elif isinstance(tiles, Specialized):
        from tuner.kernels.moe.kernel.hopper.packed import plan_specialized

        plan_combine(chunk, plan_specialized(chunk, tiles, x))
    else:
        plan_combine(chunk, plan_grouped(chunk, tiles, x))
