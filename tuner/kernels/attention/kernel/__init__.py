"""The Triton kernels of attention, and the plan that chooses among them.

No plan depends on `max_seqlen_k`, or trusts `max_seqlen_q`: a captured graph may be replayed on
any lengths that fit its tensors.
"""

from tuner.core.space import Config
from tuner.core.target import Target
from tuner.kernels.attention.arguments import fields_of
from tuner.kernels.attention.batches import classify
from tuner.kernels.attention.config import SPECIALIZED, Tiles, decode_tiles
from tuner.kernels.attention.kernel import portable
from tuner.kernels.runtime.plan import Call, Plan


def plan(call: Call, config: Config, target: Target) -> Plan:
    """The decodes of a mixed batch may get a launch of their own, with short tiles."""
    shape, tiles = fields_of(call), Tiles.read(config)
    if not call.operands["out"].span or not shape["seqs"]:
        return Plan([])
    classify(shape)
    if tiles.schedule == SPECIALIZED:
        from tuner.kernels.attention.kernel.hopper import plan as plan_tiles  # needs Gluon
    else:
        plan_tiles = portable.plan
    is_apart = tiles.decode_split and shape["batch"] == "mixed"
    short = decode_tiles(shape, target, tiles.decode_split) if is_apart else tiles
    if short.block_m >= tiles.block_m:
        return plan_tiles(call, shape, tiles, target, 0)
    prompts = plan_tiles(call, shape, tiles, target, short.block_m)
    decodes = portable.plan(call, shape, short, target, -short.block_m, prompts.counters)
    return Plan(
        [*prompts.launches, *decodes.launches],
        {**prompts.scratch, **decodes.scratch},
        prompts.counters + decodes.counters,
    )
