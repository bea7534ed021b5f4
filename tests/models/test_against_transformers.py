"""A plan's weight shapes are those of the model on the meta device, or it names what it leaves out.

The oracle knows none of the planner's names or rules. It asks only that neighbouring matrices of
one width can be stacked into the planned shapes, with none left over and no planned shape unused.
"""

import gc
import json
import re
import sys
from collections import Counter, defaultdict
from itertools import combinations

import pytest
import torch
from models.plans import SHARED_CONFIGS
from torch import nn

from tuner.core.errors import BadInput
from tuner.models import builder, meta_device, plan_model

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

MUST_MATCH = (
    "gemma4", "deepseek_v4", "nemotron_h", "minimax", "minimax_m2", "glm_moe_dsa", "deepseek_v32",
    "kimi_linear",
)  # fmt: skip
# What those may leave out: a tower's ends, and the fp32 mixing of DeepSeek-V4's residual streams.
MAY_BE_NAMED = re.compile(r"patch_embed|embed_vision|conv1d|(\.|hc_)fn$")
ELEMENTWISE = re.compile(r"bias$|A_log|\.D$|time_mix|scale$")


@pytest.fixture(scope="module")
def transformers():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "kernels", None)  # it would look for code on the Hub
        gc.disable()  # collections would double the time of the imports
        try:
            import huggingface_hub.constants
            import transformers
            from transformers import LlamaModel  # noqa: F401
        finally:
            gc.freeze()
            gc.enable()
        patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        patch.setattr(nn.Linear, "reset_parameters", lambda self: None)
        build_each_model_once(patch, transformers)
        thresholds = gc.get_threshold()
        yield transformers
    gc.set_threshold(*thresholds)
    gc.unfreeze()


def build_each_model_once(patch, transformers):
    """Builds are most of the time. So the planner builds in this process, and gets the oracle's
    model where it asks for the same class with the same config."""
    last = {}

    def remembered(from_config):
        def lookup(config, **options):
            fields = re.sub(r'"(pad_token_id|_name_or_path)": .*', "", config.to_json_string(False))
            if (key := (from_config, fields)) not in last:
                last.clear()
                last[key] = from_config(config, **options)
            return last[key]

        return lookup

    for auto in (transformers.AutoModelForCausalLM, transformers.AutoModelForImageTextToText):
        patch.setattr(auto, "from_config", remembered(auto.from_config))
    patch.setattr(meta_device, "_limit", lambda cpu_seconds: None)
    patch.setattr(
        builder, "build", lambda fields: json.loads(meta_device.reply(json.dumps([fields, 0])))
    )


def build(transformers, config):
    has_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    auto = (
        transformers.AutoModelForImageTextToText
        if has_images
        else transformers.AutoModelForCausalLM
    )
    with torch.device("meta"):
        return auto.from_config(config)


def weights_of(model):
    """{path with * for indices: shapes} of all that is multiplied with, as vLLM would hold it."""
    found, head = defaultdict(set), model.get_output_embeddings()
    for path, module in model.named_modules():
        if isinstance(module, nn.Embedding) or not (module._parameters or module._modules):
            continue
        for name, weight in module.named_parameters(recurse=False):
            shape, full = tuple(weight.shape), f"{path}.{name}".removesuffix(".weight")
            if len(shape) < 2 or ELEMENTWISE.search(full):
                continue
            if type(module).__name__ == "Conv1D":
                shape = shape[::-1]
            if module is head:
                shape = (-(-shape[0] // 64) * 64, shape[1])
            found[path.removesuffix(".linear").rpartition(".")[0]].add((full, shape))
        if getattr(module, "use_alternative_attention", False) and hasattr(module, "k_proj"):
            found[path].add((f"{path}.k_proj (as values)", tuple(module.k_proj.weight.shape)))
    return {
        tuple(sorted((re.sub(r"\b\d+\b", "*", path), shape) for path, shape in siblings))
        for siblings in found.values()
    }


def stackings(matrices, planned):
    """Yields the planned shapes that each way of stacking all of `matrices` uses."""
    if not matrices:
        yield set()
        return
    (n, k), *others = matrices
    mates = [index for index, other in enumerate(others) if other[1] == k]
    for count in range(len(mates) + 1):
        for chosen in combinations(mates, count):
            stacked = (n + sum(others[index][0] for index in chosen), k)
            if stacked in planned:
                rest = [other for index, other in enumerate(others) if index not in chosen]
                yield from (used | {stacked} for used in stackings(rest, planned))


def is_named(path, uncovered):
    """By its own path or that of a module around it, in a sentence that can be about it."""
    names = set()
    for line in uncovered:
        names.update(line.partition("these are left out: ")[2].removesuffix(".").split(", "))
        if re.search("conv(_?1d)?$", path) or "their projections are planned" not in line:
            names.update(re.findall(r"\(([\w.*]+)\) is left out", line))
    parts = path.removeprefix("model.").split(".")
    holders = (".".join(parts[:end]) for end in range(1, len(parts) + 1))
    return not names.isdisjoint(holders)


def compare(model, plan):
    """The weights that the plan names as left out, and its errors."""
    shapes = defaultdict(list)
    for tunable, shape in plan.shapes:
        shapes[tunable.name].append(shape)
    linears = {(shape["n"], shape["k"]) for shape in shapes["linear"]}
    stacks = set()
    for shape in shapes["moe"]:
        up = shape["n"] * (1 if shape["activation"].endswith("no_mul") else 2)
        stacks |= {
            ("up_proj", *sorted((up, shape["k"]))),
            ("down_proj", *sorted((shape["n"], shape["k"]))),
        }
    counts = {shape["experts"] for shape in shapes["moe"]}
    named, errors, used, widths = set(), [], set(), set()
    for siblings in weights_of(model):
        matrices = []
        for path, shape in siblings:
            role = path.rpartition(".")[2].removeprefix("gate_")
            if is_named(path, plan.uncovered):
                named.add(path)
            elif len(shape) == 2:
                matrices.append(shape)
            elif (stack := (role, *sorted(shape[1:]))) in stacks and (
                role == "up_proj" or shape[0] in counts
            ):
                used.add(stack)
            else:
                errors.append(f"{path} {shape} is neither planned nor named")
        if not (ways := list(stackings(matrices, linears))):
            errors.append(f"{siblings} are neither planned nor named")
        used.update(*ways)
        widths.update(k for _, k in matrices)
    errors += [f"{shape} is not in the model" for shape in (linears | stacks) - used]
    for shape in shapes["attention"]:
        if shape["v_dim"] >= shape["head_dim"] and shape["heads"] * shape["v_dim"] not in widths:
            errors.append(f"no projection takes {shape['heads']} heads of {shape['v_dim']}")
    if any("unknown" in line for line in plan.uncovered):
        errors.append("it is planned as a guess")
    has_attention = any("Attention" in type(module).__name__ for module in model.modules())
    if (
        has_attention
        and not shapes["attention"]
        and not re.search("attention|attn", str(plan.uncovered))
    ):
        errors.append("attention is neither planned nor named")
    return named, sorted(set(errors))


def as_transformers_knows_it(fields):
    """Without quantization, which changes no shape, and without what only Kimi's own code reads."""
    if fields.get("model_type") == "kimi_k3":
        fields = fields["text_config"] | {"hidden_act": "silu", "mla_use_output_gate": False}
        del fields["routed_expert_hidden_size"], fields["linear_attn_config"]["use_full_rank_gate"]
    for each in (fields, fields.get("text_config") or {}):
        each.pop("quantization_config", None)
    return fields


def judge(transformers, config, folder, outcomes, name):
    def plan():
        return plan_model(str(folder), max_num_batched_tokens=1, max_model_len=1)

    try:
        model = build(transformers, config)
    except Exception:  # several default configs lack a size, or need another library
        try:
            says_so = "transformers cannot build it" in " ".join(plan().uncovered)
        except BadInput as error:
            says_so = "transformers cannot build it" in str(error)
        outcomes["not buildable" if says_so else "failed"][name] = []
        return
    try:
        named, errors = compare(model, plan())
    except BadInput as error:
        named, errors = set(), [str(error)]
    if config.model_type.removesuffix("_text") in MUST_MATCH:
        errors += [f"{path} must be planned" for path in named if not MAY_BE_NAMED.search(path)]
    outcomes["failed" if errors else "named gaps" if named else "matched"][name] = errors


def conclude(outcomes):
    print(Counter({outcome: len(names) for outcome, names in outcomes.items()}))
    assert outcomes["failed"] == {}


def test_the_default_config_of_every_decoder(transformers, tmp_path):
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    outcomes = defaultdict(dict)
    for model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        try:
            config = transformers.AutoConfig.for_model(model_type)
        except Exception:  # its class has no usable defaults
            outcomes["not buildable"][model_type] = []
            continue
        config.to_json_file(tmp_path / "config.json", use_diff=False)
        judge(transformers, config, tmp_path, outcomes, model_type)
    conclude(outcomes)
    assert len(outcomes["matched"]) > len(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES) / 2
    assert outcomes["not buildable"].keys().isdisjoint(MUST_MATCH)


@pytest.mark.skipif(not SHARED_CONFIGS, reason="there are no published configs beside the checkout")
def test_published_configs(transformers, tmp_path):
    outcomes = defaultdict(dict)
    for path in SHARED_CONFIGS:
        fields = as_transformers_knows_it(json.loads(path.read_bytes()))
        (tmp_path / "config.json").write_text(json.dumps(fields))
        model_type = re.sub("^kimi_k2$", "deepseek_v3", fields.pop("model_type"))
        config = transformers.AutoConfig.for_model(model_type, **fields)
        judge(transformers, config, tmp_path, outcomes, path.stem)
    conclude(outcomes)
    assert not outcomes["not buildable"]


def test_the_oracle_notices_a_wrong_size_and_a_missing_layer(transformers, model):
    path = model(num_hidden_layers=1)
    built = build(transformers, transformers.AutoConfig.from_pretrained(path))
    plan = plan_model(path)
    assert compare(built, plan) == (set(), [])
    assert compare(built, plan_model(model(num_key_value_heads=4)))[1]
    plan.launches[:] = [launch for launch in plan.launches if launch.layers != ("down_proj",)]
    assert compare(built, plan)[1]
