"""Models with tuner's attention and experts, against the same weights in eager mode."""

import copy
import os
import sys
import textwrap

import pytest
import torch

from tuner import BadInput, kernels
from tuner.client import log

transformers = pytest.importorskip("transformers")
from tuner.integrations.transformers import attention  # noqa: E402
from tuner.integrations.transformers.sequences import sequences_of  # noqa: E402

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
SMALL = {
    "vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1,
    "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "initializer_range": 0.3,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None,
}  # fmt: skip
MODELS = {
    "llama": {},
    "mistral": {"sliding_window": 3},
    "gemma2": {"sliding_window": 4, "attn_logit_softcapping": 2.0},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 4},
}
# Padding on the left, on the right, and in the middle, as a second turn leaves it.
PADDED = [[0, 0, 0, 1, 1, 1, 1], [1, 1, 1, 1, 1, 0, 0], [0, 1, 1, 0, 0, 1, 1]]


@pytest.fixture
def calls(monkeypatch):
    """The kernels that were called, and what tuner warned of."""
    made = []
    for name in ("flash_attn_varlen_func", "fused_moe"):
        kernel = getattr(kernels, name)

        def counted(*args, kernel=kernel, name=name, **kwargs):
            made.append(name)
            return kernel(*args, **kwargs)

        monkeypatch.setattr(kernels, name, counted)
    monkeypatch.setattr(log, "_warned", set())
    return made


def pair(kind, auto=transformers.AutoModelForCausalLM, **settings):
    """An eager model, and one on tuner with the same weights."""
    config = transformers.AutoConfig.for_model(
        kind, **{**SMALL, **MODELS.get(kind, {}), **settings}
    )
    eager, ours = (
        auto.from_config(copy.deepcopy(config), attn_implementation=n, experts_implementation=n)
        for n in ("eager", "tuner")
    )
    for name, weights in eager.named_parameters():
        if "bias" in name or "sinks" in name:
            weights.data.normal_()
    ours.load_state_dict(eager.state_dict())
    return eager.to(DEVICE).eval(), ours.to(DEVICE).eval()


def batch(mask):
    mask = torch.tensor(mask, device=DEVICE)
    return {"input_ids": torch.randint_like(mask, 2, 64), "attention_mask": mask}


def assert_same(models, inputs):
    with torch.no_grad():
        wanted, found = (model(**inputs)[0] for model in models)
    real = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"])).bool()
    assert found.isfinite().all()
    torch.testing.assert_close(found[real], wanted[real], rtol=2e-4, atol=2e-4)


@pytest.mark.parametrize("kind", ["gemma2", "gpt_oss"])
def test_a_padded_batch_gives_eager_logits(kind, calls, caplog):
    assert_same(pair(kind), batch(PADDED))
    assert "flash_attn_varlen_func" in calls
    assert ("fused_moe" in calls) == (kind == "gpt_oss")
    assert "tuner:" not in caplog.text


@pytest.mark.parametrize(
    ("kind", "cache", "mask"),
    [
        ("llama", "dynamic", [[1, 1, 1], [1, 1, 1]]),
        ("llama", "static", [[1, 1, 1]]),
        ("qwen3_moe", "dynamic", [[0, 1, 1], [1, 1, 1]]),
        ("mistral", "static", [[0, 0, 1, 1], [1, 1, 1, 1]]),
    ],
)
def test_generating_with_a_cache_gives_eager_logits(kind, cache, mask, calls):
    inputs = batch(mask)
    with torch.inference_mode():
        wanted, found = (
            model.generate(
                **inputs, max_new_tokens=3, do_sample=False, cache_implementation=cache,
                output_logits=True, return_dict_in_generate=True, disable_compile=True,
            ).logits
            for model in pair(kind)
        )  # fmt: skip
    torch.testing.assert_close(found, wanted, rtol=2e-4, atol=2e-4)
    assert calls.count("flash_attn_varlen_func") >= 3
    assert calls.count("fused_moe") == 3 * (kind == "qwen3_moe")


def test_packed_documents_do_not_see_each_other(calls):
    positions = torch.tensor([[0, 1, 2, 0, 1, 0, 1, 2]], device=DEVICE)
    inputs = {"input_ids": positions + 5, "position_ids": positions, "use_cache": False}
    assert_same(pair("llama"), inputs)
    assert calls == ["flash_attn_varlen_func"]


def test_a_model_that_has_run_once_compiles_to_one_graph():
    eager, ours = pair("qwen3_moe")
    inputs = {**batch([[0, 1, 1]]), "use_cache": False}
    assert_same((eager, ours), inputs)
    assert_same((eager, torch.compile(ours, backend="eager", fullgraph=True)), inputs)


def test_an_encoder_gives_eager_states(calls):
    assert_same(pair("bert", transformers.AutoModel), batch(PADDED))
    assert calls == ["flash_attn_varlen_func"]


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss", "gemma2"])
def test_training_stays_in_torch_and_has_eager_gradients(kind, calls, caplog):
    inputs, gradients = batch([[1] * 6]), []
    for model in pair(kind):
        model.train()(**inputs, labels=inputs["input_ids"]).loss.backward()
        gradients.append(model.get_input_embeddings().weight.grad)
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)
    assert not calls
    assert "because of training" in caplog.text


def test_an_unknown_activation_stays_in_torch(calls, caplog):
    assert_same(pair("qwen3_moe", hidden_act="tanh"), batch([[1, 1, 1]]))
    assert "fused_moe" not in calls
    assert "an activation that fused_moe lacks" in caplog.text


def test_a_model_with_its_own_attention_gets_the_mask_that_it_expects(calls, caplog):
    config = transformers.BloomConfig(vocab_size=64, hidden_size=32, n_layer=1, n_head=2)
    eager = transformers.BloomForCausalLM(config).to(DEVICE).eval()
    ours = copy.deepcopy(eager)
    ours.config._attn_implementation = "tuner"
    assert_same((eager, ours), batch([[1] * 5]))
    assert "an attention of its own" in caplog.text


def attend(mask, **options):
    q, k, v = torch.randn(3, len(mask), 1, mask.shape[-1], 16, device=DEVICE)
    found, _ = attention(torch.nn.Identity().eval(), q, k, v, mask.to(DEVICE), **options)
    wanted = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask.to(DEVICE))
    torch.testing.assert_close(found.transpose(1, 2), wanted.nan_to_num(), rtol=1e-4, atol=1e-4)


def test_a_mask_with_gaps_or_weights_stays_in_torch(calls):
    attend(torch.tensor([[1, 0, 1], [0, 1, 0], [1, 1, 1]]).bool()[None, None])
    attend(torch.randn(1, 1, 3, 3))
    assert not calls


def test_a_mask_that_was_changed_in_place_is_read_again(calls):
    mask = torch.ones(1, 1, 3, 3, dtype=torch.bool, device=DEVICE)
    attend(mask)
    attend(mask.tril_())
    assert len(calls) == 2


def test_sparse_attention_is_refused():
    with pytest.raises(BadInput, match="passes indices"):
        attend(torch.ones(1, 1, 2, 2).bool(), indices=torch.zeros(1))


def test_sequences_express_every_mask_of_unbroken_runs():
    at = torch.arange(9)
    for _ in range(60):
        behind = at[-int(torch.randint(1, 10, ())) :, None] - at
        left, right = torch.randint(0, 10, (2,)) * torch.randint(0, 2, (2,))
        documents = (torch.rand(9) < 0.15).cumsum(0)
        mask = (
            (behind <= left) & (behind >= -right) & (documents[-len(behind) :, None] == documents)
        )
        mask = mask & (torch.rand(2, 1, 9) < 0.8)
        found = torch.zeros_like(mask)
        for each in sequences_of(mask):
            for s in range(len(each.cu_seqlens_q) - 1):
                queries, keys = (range(*cu[s : s + 2]) for cu in each[2:4])
                for after, query in enumerate(reversed(queries)):
                    seen = keys[: len(keys) - after * each.causal]
                    seen = seen[-each.window - 1 :] if each.window >= 0 else seen
                    row, token = (index[query] for index in each.queries)
                    assert (each.keys[0][seen] == row).all()
                    found[row, token, each.keys[1][seen]] = True
        assert torch.equal(found, mask)


PRETRAINED = os.environ.get("TUNER_TEST_MODEL")
needs_model = pytest.mark.skipif(not PRETRAINED, reason="TUNER_TEST_MODEL names no model")


@needs_model
def test_the_first_layers_of_a_pretrained_model_give_eager_logits(calls):
    """The interpreter would take a minute over all of them."""
    models = [
        transformers.AutoModelForCausalLM.from_pretrained(
            PRETRAINED, num_hidden_layers=2, dtype=torch.float32, attn_implementation=name
        ).to(DEVICE)
        for name in ("eager", "tuner")
    ]
    assert_same(models, batch([[0, 0, 1, 1, 1], [1, 1, 1, 1, 1]]))
    assert len(calls) == 2


@needs_model
@pytest.mark.slow
def test_a_pretrained_model_generates_as_in_eager_mode_under_tuner_run(site):
    script = f"""
        import torch, transformers
        words = transformers.AutoTokenizer.from_pretrained({PRETRAINED!r}, padding_side="left")
        words.pad_token = words.eos_token
        inputs = words(["The capital of France is", "Hello"], padding=True, return_tensors="pt")
        model = transformers.AutoModelForCausalLM.from_pretrained(
            {PRETRAINED!r}, dtype=torch.float32, attn_implementation="tuner")
        assert model.config._attn_implementation == "tuner"
        options = dict(max_new_tokens=3, do_sample=False, return_dict_in_generate=True)
        found = model.generate(**inputs, **options, output_logits=True).logits
        model.set_attn_implementation("eager")
        wanted = model.generate(**inputs, **options, output_logits=True).logits
        torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-3)
    """
    ran = site.run("run --", sys.executable, "-c", textwrap.dedent(script), TRITON_INTERPRET="0")
    assert "tuner:" not in ran.stderr
