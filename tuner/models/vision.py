"""A vision tower: blocks of unmasked attention over an image's patches, and a merger."""

from tuner.core.errors import BadInput
from tuner.models.parts import Parts
from tuner.models.section import Section
from tuner.models.serving import Batch


def add_vision(parts: Parts, vision: Section) -> None:
    """A tower that cannot be read does not stand in the way of the text model."""
    before = len(parts.found)
    try:
        _add_tower(parts, vision)
    except BadInput as error:
        del parts.found[before:]
        parts.uncovered.append(f"The vision tower is left out: {error}.")


def _add_tower(parts: Parts, vision: Section) -> None:
    hidden = vision.size("embed_dim", 0) or vision.size("hidden_size")
    depth, all_heads = vision.depth(), vision.size("num_attention_heads")
    width = vision.size("intermediate_size", 0) or hidden * vision.size("mlp_ratio")
    heads, dim = parts.shard(all_heads, "its head count"), max(hidden // all_heads, 1)
    own, counts = parts.shard(width, "its MLP's width"), parts.serving.patch_counts()
    gated = vision.word("hidden_act") == "silu"
    for name, n, k in (
        ("attn.qkv", 3 * heads * dim, hidden),
        ("attn.proj", hidden, heads * dim),
        ("mlp.linear_fc1", own * (1 + gated), hidden),
        ("mlp.linear_fc2", hidden, own),
    ):
        paths = [f"visual.blocks.{block}.{name}" for block in range(depth)]
        parts.linear(f"vision {name}", n, k, paths, counts)
    images = [Batch(1, patches, patches, patches) for patches in counts]
    sizes = {"heads": heads, "kv_heads": heads, "head_dim": dim, "page": 0, "causal": False}
    parts.attention("vision attention", images, depth, **sizes)
    if merged := vision.size("spatial_merge_size", 0) ** 2:
        _add_merger(parts, vision, hidden * merged, [max(count // merged, 1) for count in counts])
        parts.uncovered.append("The vision tower's patch embedding, a convolution, is left out.")
    else:
        parts.uncovered.append("The vision tower's patch embedding and projector are left out.")


def _add_merger(parts: Parts, vision: Section, width: int, counts: list[int]) -> None:
    out = vision.size("out_hidden_size", 0) or vision.size("hidden_size")
    own = parts.shard(width, "its merger's width")
    for name, n, k in (("linear_fc1", own, width), ("linear_fc2", out, own)):
        parts.linear(f"vision merger.{name}", n, k, [f"visual.merger.{name}"], counts)
