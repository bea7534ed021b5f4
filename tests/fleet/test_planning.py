"""Which of a model's shapes each target of a mixed cluster tunes."""

import json
from types import SimpleNamespace

from fleet.test_ray import TINY_LLAMA

from tuner.cli.fleet import _layers
from tuner.core.key import Key
from tuner.core.target import Target
from tuner.models import plan_model


def test_int4_is_tuned_only_where_vllm_would_send_it(tmp_path):
    awq = {"quant_method": "awq", "bits": 4, "group_size": 32}
    (tmp_path / "config.json").write_text(json.dumps(TINY_LLAMA | {"quantization_config": awq}))
    plan, names = plan_model(str(tmp_path), max_num_batched_tokens=2), {"sm_80:108", "gfx942:304"}
    infos = [
        SimpleNamespace(keys=[Key.of(*each, Target.parse(name)) for each in plan.shapes])
        for name in names
    ]
    for unserved, targets in ((False, {"gfx942:304"}), (True, names)):
        layers = _layers(plan, infos, unserved)
        assert {key.target for key in layers if "int4" in key.shape} == targets
        assert {key.target for key, label in layers.items() if "lm_head" in label} == names
        assert all("_proj" in label for key, label in layers.items() if "int4" in key.shape)
