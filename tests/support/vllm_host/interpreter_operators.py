"""The few of vLLM's C++ operators that its Triton MoE and the models need, in torch."""

import torch
from torch.nn import functional

_NAMESPACES = ("_C", "_moe_C", "_C_cache_ops")
_libraries = {name: torch.library.Library(name, "FRAGMENT") for name in _NAMESPACES}


def operator(library, schema):
    def register(function):
        _libraries[library].define(function.__name__ + schema)
        _libraries[library].impl(function.__name__, function, "CompositeExplicitAutograd")

    return register


@operator("_C", "(int[] nodes) -> ()")
def init_cpu_memory_env(nodes):
    pass


@operator("_C", "(Tensor! out, Tensor x) -> ()")
def silu_and_mul(out, x):
    gate, up = x.chunk(2, -1)
    out.copy_(functional.silu(gate) * up)


@operator("_C", "(Tensor! out, Tensor x) -> ()")
def gelu_tanh_and_mul(out, x):
    gate, up = x.chunk(2, -1)
    out.copy_(functional.gelu(gate, approximate="tanh") * up)


@operator("_moe_C", "(Tensor x, Tensor! out, Tensor? ids=None, Tensor? local=None) -> ()")
def moe_sum(x, out, ids=None, local=None):
    out.copy_(x.sum(1))


@operator(
    "_moe_C",
    "(Tensor! weights, Tensor! ids, Tensor! places, Tensor logits, bool normalize, Tensor? bias,"
    " Tensor? padding=None) -> ()",
)
def topk_softmax(weights, ids, places, logits, normalize, bias, padding=None):
    best, chosen = logits.float().softmax(-1).topk(ids.shape[1])
    weights.copy_(best / best.sum(-1, keepdim=True) if normalize else best)
    ids.copy_(chosen)


@operator(
    "_moe_C",
    "(Tensor ids, int experts, int block, Tensor! order, Tensor! owners, Tensor! total,"
    " Tensor? local, Tensor? scatter=None) -> ()",
)
def moe_align_block_size(ids, experts, block, order, owners, total, local, scatter=None):
    order.fill_(ids.numel())
    owners.fill_(-1)
    blocks = 0
    for expert in range(experts):
        (pairs,) = torch.where(ids.flatten() == expert)
        order[blocks * block :][: len(pairs)] = pairs
        needed = -(-len(pairs) // block)
        owners[blocks : blocks + needed] = expert
        blocks += needed
    total.fill_(blocks * block)


@operator("_C", "(Tensor! out, Tensor x, Tensor scale, int[]? group=None) -> ()")
def static_scaled_fp8_quant(out, x, scale, group=None):
    out.copy_((x.float() / scale).clamp(-448, 448))


@operator(
    "_C",
    "(Tensor x, Tensor! out, Tensor! scales, int group, float least, float low, float high,"
    " bool ue8m0, bool by_columns, bool aligned) -> ()",
)
def per_token_group_fp8_quant(x, out, scales, group, least, low, high, *_):
    groups = x.float().unflatten(-1, (-1, group))
    scales.copy_(groups.abs().amax(-1).clamp(min=least) / high)
    out.copy_((groups / scales[..., None]).clamp(low, high).flatten(-2))


@operator(
    "_C_cache_ops",
    "(Tensor latent, Tensor rotary, Tensor! cache, Tensor slots, str dtype, Tensor scale,"
    " bool unscaled=False) -> ()",
)
def concat_and_cache_mla(latent, rotary, cache, slots, dtype, scale, unscaled=False):
    (rows,), page = torch.where(slots >= 0), cache.shape[1]
    values = torch.cat([latent, rotary], -1)[rows]
    if dtype.startswith("fp8"):
        values = (values / scale).to(torch.float8_e4m3fn).view(cache.dtype)
    cache[slots[rows] // page, slots[rows] % page] = values


@operator(
    "_C_cache_ops",
    "(Tensor cache, Tensor! out, Tensor table, Tensor starts, Tensor owners, int tokens, str dtype,"
    " Tensor scale, Tensor? firsts) -> ()",
)
def gather_and_maybe_dequant_cache(cache, out, table, starts, owners, tokens, dtype, scale, firsts):
    seqs, page = owners[:tokens], cache.shape[1]
    positions = torch.arange(tokens) - starts[seqs] + firsts[seqs]
    values = cache[table[seqs, positions // page], positions % page]
    if dtype.startswith("fp8"):
        values = values.view(torch.float8_e4m3fn).float() * scale
    out[:tokens] = values
