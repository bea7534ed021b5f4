"""Attention's arguments, its other backends, and its part as a Tunable."""

import itertools
import math
from pathlib import Path

import pytest
import torch
from support.attention import Batch, assert_close, indices
from support.kernels import DEVICE, local_target, relative_error

from tuner import BadInput, Config, Target, kernels
from tuner.kernels.attention import examples
from tuner.kernels.attention.backends import BACKENDS
from tuner.kernels.attention.tunable import TUNABLE
from tuner.kernels.runtime.binding import REFERENCE
from tuner.kernels.runtime.tensors import operand_of

LENGTHS = [(1, 40), (0, 3), (9, 5), (6, 21)]
SMALL = {"heads": 4, "kv_heads": 2, "head_dim": 32, "dtype": "bf16"}
IN_PARTS = {"kv_heads": 1, "dim": 48, "v_dim": 32, "latent": True, "q_v": "heads_first"}
BATCHES = {
    "decode": {"seqs": 33, "q_len": 1, "kv_len": 131072},
    "prefill": {"seqs": 3, "q_len": 3000, "kv_len": 5000},
    "mixed": {"seqs": 33, "q_len": 1000, "kv_len": 8000, "q_tokens": 1032},
}


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dropout_p": 0.1}, "dropout"),
        ({"return_attn_probs": True}, "return_attn_probs"),
        ({"q_v": zeros(1)}, r"q_v must be bf16 \[16, 4, 32\]"),
        ({"q_v": [1.0]}, "q_v must be a tensor"),
        ({"q_v": zeros(16, 4, 32)}, "at least twice q's, not 32 beside 32"),
        ({"cp_world_size": 2}, "cp_world_size is not supported"),
        ({"unheard_of": 1}, "unheard_of is not supported"),
        ({"q": zeros(16, 4)}, r"q must be \[tokens, heads, dim\]"),
        ({"q": zeros(16, 3, 32)}, "multiple of kv_heads"),
        ({"q": zeros(16, 4, 16)}, "head size 16, but k has 32"),
        ({"q": zeros(16, 4, 32, dtype=torch.float16)}, "dtype fp16, but k has bf16"),
        ({"k": [1.0]}, "k must be a tensor"),
        ({"block_table": None}, "without a block_table"),
        ({"block_table": indices([[0]])}, "block_table must be"),
        ({"seqused_k": None}, "needs seqused_k or cu_seqlens_k"),
        ({"seqused_k": indices([1])}, "seqused_k must be"),
        ({"max_seqlen_q": None}, "max_seqlen_q must be"),
        ({"window_size": (1,)}, "window_size must be"),
        ({"softcap": -1.0}, "softcap must be"),
        ({"softmax_scale": math.nan}, "softmax_scale must be"),
        ({"s_aux": zeros(3)}, "s_aux must be"),
        ({"out": zeros(16, 4, 16)}, "out must be"),
    ],
)
def test_bad_arguments_are_refused_by_name(change, message):
    with pytest.raises(BadInput, match=message):
        Batch(LENGTHS).run(**change)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"block_m": 24, "block_n": 32}, "block_m must be a power of two"),
        ({"block_m": 16}, "lacks block_n"),
        ({"block_m": 16, "block_n": 32, "schedule": "other"}, "schedule must be"),
        ({"block_m": 16, "block_n": 32, "schedule": "specialized"}, "specialized schedule needs"),
        ({"backend": "other"}, "backend must be"),
    ],
)
def test_bad_configs_are_refused(config, message):
    with pytest.raises(BadInput, match=message):
        Batch(LENGTHS).run(config)


def test_the_order_of_flash_attn_and_the_keywords_of_vllm():
    batch = Batch(LENGTHS, page=0, scale=0.3, window=(7, 0))
    names = ("q", "k", "v", "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
    out = kernels.flash_attn_varlen_func(
        *(batch.call[name] for name in names), 0.0, 0.3, True, [7, 0],
        fa_version=3, scheduler_metadata=None, num_splits=0, q_v=None, cp_world_size=1,
    )  # fmt: skip
    assert_close(out, batch.answer()[0])


@pytest.mark.parametrize("page", [0, 16])
@pytest.mark.parametrize(("causal", "window"), [(True, (-1, -1)), (True, (4, 0)), (False, (4, 2))])
def test_sdpa_as_a_backend(page, causal, window):
    Batch(LENGTHS, page=page, causal=causal, window=window).check({"backend": "sdpa"})


def test_q_v_needs_one_cache_that_it_does_not_overwrite():
    batch = Batch([(1, 40)], **IN_PARTS)
    for change in ({"k": batch.call["k"].clone()}, {"out": batch.call["v"][0, :4, 0][None]}):
        with pytest.raises(BadInput, match=r"q_v needs v = cache\[..., :32\]"):
            batch.run(**change)


def test_q_v_has_the_shape_and_the_bits_of_the_whole_query():
    batch, shapes = Batch(LENGTHS, **IN_PARTS), []
    v = batch.call["v"]
    whole = {"q": torch.cat(batch.queries), "k": v.as_strided((*v.shape[:-1], 48), v.stride())}
    results = []
    for change in ({}, {**whole, "q_v": None}, {"out": batch.call["q_v"]}):
        TUNABLE.operator.bindings.clear()
        results.append(batch.run(**change))
        shapes += (binding.key for binding in TUNABLE.operator.bindings.values())
    assert shapes == shapes[:1] * 3
    assert all(torch.equal(each, results[0]) for each in results)
    reference = TUNABLE.reference({**batch.call, "q_v": whole["q"][..., :32]})
    torch.testing.assert_close(reference, batch.answer()[0], rtol=1e-4, atol=1e-5)


def test_a_query_that_is_served_in_parts_is_tuned_in_parts():
    TUNABLE.operator.bindings.clear()
    Batch([(1, 40)], **{**IN_PARTS, "dim": 288, "v_dim": 256}).run()
    (binding,) = TUNABLE.operator.bindings.values()
    served, shape, target = binding._call.to_json(), binding.key.bucket, local_target()
    (inputs,) = TUNABLE.inputs_like(served, shape, DEVICE, 1)
    described = {n: operand_of(t) for n, t in inputs.items() if isinstance(t, torch.Tensor)}
    assert "q_v" in described
    assert described == TUNABLE.call_like(served, shape, target)["operands"]
    out = TUNABLE.run(inputs, TUNABLE.default(shape, target))
    assert relative_error(out, TUNABLE.reference(inputs)) < TUNABLE.tolerance(shape)


def test_a_backend_refuses_what_it_would_ignore():
    with pytest.raises(BadInput, match="takes no q_v"):
        Batch(LENGTHS, **IN_PARTS).run({"backend": "sdpa"})
    with pytest.raises(BadInput, match="takes no s_aux"):
        Batch(LENGTHS, sinks=True).run({"backend": "sdpa"})


@pytest.mark.parametrize("page", [0, 3])
def test_the_reference_that_tuning_trusts(page):
    batch = Batch(
        LENGTHS,
        page=page,
        causal=False,
        window=(6, 2),
        softcap=2.0,
        sinks=True,
        alibi=True,
        fp8=True,
    )
    actual = TUNABLE.reference({**batch.call, "return_softmax_lse": True})
    torch.testing.assert_close(actual, batch.answer(), rtol=1e-4, atol=1e-5)


def test_the_reference_backend_leaves_padding_alone():
    batch = Batch([(2, 20)])
    q = torch.cat([batch.call["q"]] * 2)
    given = {**batch.call, "q": q, "out": torch.full_like(q, 7)}
    tensors = [given.get(name) for name in TUNABLE.Tensors._fields]
    out = BACKENDS[REFERENCE](tensors, TUNABLE.Options(2, 20, causal=True))
    assert_close(out[:2], batch.answer()[0])
    assert (out[2:] == 7).all()


def test_a_backward_pass_is_refused():
    batch = Batch([(2, 20)], window=(7, 0))
    out = batch.run(q=batch.call["q"].requires_grad_())
    assert_close(out.detach(), batch.answer()[0])
    with pytest.raises(BadInput, match="no gradient for q"):
        out.sum().backward()


def test_the_digest_covers_the_kernels_and_their_tiling_but_not_the_search():
    folder = Path(examples.__file__).parent
    sources = set(TUNABLE.sources())
    assert {*folder.glob("kernel/**/*.py"), folder / "config.py", folder / "batches.py"} <= sources
    assert not {folder / f"{name}.py" for name in ("space", "tunable", "examples")} & sources


@pytest.mark.parametrize("schedule", ["portable", "specialized"])
def test_a_plan_has_exactly_its_kernels_parameters(schedule):
    """Triton's public launch, which unknown versions fall back to, refuses any other."""
    shape, target = TUNABLE.shape({**SMALL, **BATCHES["mixed"]}), Target("sm_90", 132)
    config = Config(block_m=128, block_n=64, decode_split=2, schedule=schedule)
    plan = TUNABLE.plan(TUNABLE.with_outputs(TUNABLE.example(shape, target)), config, target)
    assert len(plan.launches) == 2
    for launch in plan.launches:
        assert launch.arguments.keys() == set(launch.kernel.arg_names)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, IN_PARTS], ids=["whole", "q_v"])
def test_under_torch_compile(options):
    batch = Batch([(2, 20)], window=(7, 0), **options)
    compiled = torch.compile(lambda q: batch.run(q=q), fullgraph=True, backend="aot_eager")
    assert_close(compiled(batch.call["q"]), batch.answer()[0])


@pytest.mark.parametrize("kind", BATCHES)
def test_batches_are_tuned_apart_on_ragged_lengths(kind):
    bucket = TUNABLE.bucket(TUNABLE.shape({**SMALL, **BATCHES[kind]}))
    assert bucket["batch"] == kind
    queries, keys = examples.lengths(bucket)
    assert (max(queries), max(keys)) == (bucket["q_len"], bucket["kv_len"])
    assert len(set(keys)) > 1


def test_a_bucket_is_its_own_bucket_and_has_a_low_end():
    sizes = (1, 2, 3, 5, 16, 17, 33, 100, 1000, 5000, 40000)
    for seqs, q_len, kv_len, fill in itertools.product(sizes, sizes, sizes[4:], (0, 0.7, 1)):
        tokens = max(q_len, int(fill * seqs * q_len))
        fields = {**SMALL, "seqs": seqs, "q_len": q_len, "kv_len": kv_len, "q_tokens": tokens}
        bucket = TUNABLE.bucket(TUNABLE.shape(fields))
        assert TUNABLE.bucket(TUNABLE.shape(bucket)) == bucket
        assert TUNABLE.bucket(TUNABLE.shape(TUNABLE.low_end(bucket))) == bucket


@pytest.mark.parametrize(
    "fields",
    [
        {"seqs": 3, "q_len": 1, "kv_len": 90, "kv_dtype": "fp8"},
        {"seqs": 2, "q_len": 30, "kv_len": 30, "page": 0, "causal": False, "window": 9},
        {"seqs": 3, "q_len": 30, "kv_len": 70, "q_tokens": 32, "window": 20},
    ],
)
def test_tuning_runs_the_call_that_was_compiled(fields):
    shape, target = TUNABLE.shape({**SMALL, **fields}), local_target()
    inputs = TUNABLE.inputs(shape, DEVICE)
    described = {n: operand_of(t) for n, t in inputs.items() if isinstance(t, torch.Tensor)}
    assert described == TUNABLE.example(shape, target).operands
    out = TUNABLE.run(inputs, TUNABLE.default(shape, target))
    assert relative_error(out, TUNABLE.reference(inputs)) < TUNABLE.tolerance(shape)


@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_90", "sm_100", "gfx942", "gfx1100"])
def test_defaults_and_starts_obey_the_rules(arch):
    target = Target.parse(arch, need_units=False)
    heads = [(32, 8, 128, 128), (16, 16, 72, 72), (8, 1, 256, 256), (128, 1, 576, 512)]
    for batch, sizes, dtype in itertools.product(BATCHES.values(), heads, ("bf16", "fp32")):
        names = ("heads", "kv_heads", "head_dim", "v_dim")
        shape = TUNABLE.shape({**batch, **dict(zip(names, sizes, strict=True)), "dtype": dtype})
        starts = TUNABLE.space(shape, target).starts
        for config in (TUNABLE.default(shape, target), *TUNABLE.fallbacks(shape, target), *starts):
            assert TUNABLE.problem(Config(config), shape, target) is None
