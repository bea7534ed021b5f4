"""No config makes the build process run its code, hang, or take the machine's memory."""

import os

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from models.plans import HYBRID, MLA, MOE, sizes

from tuner.core.errors import BadInput
from tuner.models import builder, plan_model

pytestmark = pytest.mark.slow


def build_processes():
    children = psutil.Process().children()
    live = (child for child in children if child.status() != psutil.STATUS_ZOMBIE)
    return [child for child in live if child.cmdline()[-1].endswith("meta_device.py")]


@pytest.mark.parametrize("model_type", ["mistral", "novel"])
def test_a_checkpoints_code_is_never_run(model, tmp_path, monkeypatch, model_type):
    for name in ("own", "transformers"):
        (tmp_path / f"{name}.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.chdir(tmp_path)
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    path = model(model_type=model_type, auto_map=classes, _attn_implementation_internal="acme/own")
    plan = plan_model(path)
    assert sizes(plan, "o_proj") == {(4096, 4096)}
    assert bool(plan.uncovered) == (model_type == "novel")
    assert not (tmp_path / "ran").exists()


def test_a_build_that_wants_too_much_memory_costs_only_itself(model):
    # The class makes a list with an entry for each repeat: 16 GB.
    path = model(model_type="gpt_neo", attention_types=[[["global"] * 1000, 2 * 10**6]])
    assert "MemoryError" in plan_model(path).uncovered[0]
    assert plan_model(model(model_type="mistral")).uncovered == []


def test_a_build_that_never_ends_is_stopped(model, monkeypatch):
    monkeypatch.setattr(builder, "MAX_CPU_SECONDS", 0.5)
    path = model(model_type="gpt_neo", attention_types=[[[], 10**15]])
    assert "takes too long" in plan_model(path).uncovered[0]
    assert build_processes() == []


def test_a_process_that_has_ended_is_replaced_and_a_missing_library_is_named(
    model, tmp_path, monkeypatch
):
    plan_model(model(model_type="novel"))
    (tmp_path / "transformers.py").write_text("raise ImportError('not installed')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    try:
        build_processes()[0].kill()
        plan = plan_model(model(**MLA))
    finally:
        for process in build_processes():
            process.kill()
    assert "not installed" in plan.uncovered[0]
    assert sizes(plan, "fused_qkv_a_proj") == {(2112, 4096)}


_JUNK = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-1, 70)
    | st.integers()
    | st.floats()
    | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=3,
)
_FIELDS = sorted({
    *MLA, *HYBRID, "hidden_size", "num_hidden_layers", "torch_dtype", "layer_types",
    "quantization_config", "vision_config", "text_config", "moe_layer_freq", "mlp_only_layers",
    "sliding_window",
})  # fmt: skip


@settings(max_examples=60)
@given(
    st.sampled_from([MOE, MLA, HYBRID]),
    st.dictionaries(st.sampled_from(_FIELDS), _JUNK, max_size=2),
)
def test_a_damaged_config_is_planned_or_refused_in_a_line(model, monkeypatch, base, damage):
    monkeypatch.setattr(builder, "MAX_CPU_SECONDS", 1)
    try:
        plan = plan_model(model(**base | damage), max_num_batched_tokens=2)
    except BadInput as error:
        assert "config.json: " in str(error)
        assert "\n" not in str(error)
    else:
        assert plan.shapes or plan.uncovered
