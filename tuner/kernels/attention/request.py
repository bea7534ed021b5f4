"""A call's arguments under their names, in the dispatcher's order."""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor


class Tensors(NamedTuple):
    q: "Tensor"
    k: "Tensor"
    v: "Tensor"
    cu_seqlens_q: "Tensor"
    cu_seqlens_k: "Tensor | None" = None
    seqused_k: "Tensor | None" = None
    block_table: "Tensor | None" = None
    s_aux: "Tensor | None" = None
    alibi_slopes: "Tensor | None" = None
    q_descale: "Tensor | None" = None
    k_descale: "Tensor | None" = None
    v_descale: "Tensor | None" = None
    out: "Tensor | None" = None
    lse: "Tensor | None" = None


class Options(NamedTuple):
    max_seqlen_q: int
    max_seqlen_k: int  # rounded up, so that a growing batch keeps its plan
    scale: float | None = None
    causal: bool = False
    left: int = -1
    right: int = -1
    softcap: float = 0.0
    num_splits: int = 0
    with_lse: bool = False
    v_in_k: bool = False  # whether v is a view of the first columns of k
