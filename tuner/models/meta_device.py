"""The build process: transformers builds each config on the meta device, and this describes it.

It is run as a script and imports nothing of tuner's. Requests and replies are lines of JSON. The
config is untrusted, so the kernel limits each build's memory and time.
"""

import gc
import inspect
import json
import os
import re
import resource
import select
import signal
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

_MAX_BUILD_BYTES = 2 * 2**30
_MAX_WALL_SECONDS = 300
_MAX_IDLE_SECONDS = 30
_MAX_MODULES = 200_000

_SCALARS = (bool, int, float, str, type(None))
# Fields that name code to load, or a quantizer to run.
_UNSAFE_FIELD = re.compile(
    r"auto_map|configuration_files|(quantization|compression)_config|.*_implementation.*|_[^_].*"
)
_SIZE_FIELD = re.compile(
    r"(?!.*(mtp|nextn|vision|mm_)).*((hidden|intermediate|latent)_size|head_dim|_heads|_rank)"
)


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints is no reply
    sys.modules["kernels"] = None  # type: ignore[assignment]  # it runs code from the Hub
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    gc.disable()  # collections take half of the imports' time
    while select.select([sys.stdin], [], [], _MAX_IDLE_SECONDS)[0]:
        if not (line := sys.stdin.readline()):
            break
        signal.alarm(_MAX_WALL_SECONDS)
        answer = reply(line)
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.alarm(0)
        print(answer, file=replies, flush=True)
    os._exit(0)  # torch takes a second to tear down


def reply(request: str) -> str:
    try:
        return json.dumps(_answer(*json.loads(request)))
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        return json.dumps({"problem": f"transformers cannot build it ({cause})"})


def _answer(fields: dict[str, Any], cpu_seconds: float) -> dict[str, Any]:
    import torch
    import transformers
    from transformers.activations import ACT2FN
    from transformers.models.auto import modeling_auto as auto

    if (model_type := _model_type(fields, auto)) is None:
        return {"problem": f"transformers {transformers.__version__} has no class for it"}
    _warm_up()
    _limit(cpu_seconds)
    with tempfile.TemporaryDirectory() as folder:
        safe = _sanitized(fields, set(ACT2FN)) | {"model_type": model_type}
        Path(folder, "config.json").write_text(json.dumps(safe))
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    text = config.get_text_config()
    resolved = _resolved(text)
    has_decoder = resolved.get("is_decoder") or resolved.get("is_encoder_decoder")
    if config.model_type in getattr(auto, "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES", ()):
        factory = auto.AutoModelForImageTextToText
    elif config.model_type in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        factory = auto.AutoModelForCausalLM
    else:
        factory = auto.AutoModel
    with torch.device("meta"):
        model = factory.from_config(config, trust_remote_code=False, attn_implementation="eager")
    modules, head = dict(model.named_modules()), model.get_output_embeddings()
    if len(modules) > _MAX_MODULES:
        raise ValueError(f"it has more than {_MAX_MODULES} modules")
    return {
        "modules": [_describe(*each) for each in modules.items() if _matters(*each)],
        "head": next((path for path, module in modules.items() if module is head), None),
        "is_encoder": model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not has_decoder,
        "resolved": resolved,
        "ignored": _ignored_sizes(fields.get("text_config") or fields, text, modules),
    }


@cache
def _warm_up() -> None:
    """Imports what all models need, outside the first build's limits."""
    from torch import nn
    from transformers import LlamaModel  # noqa: F401

    nn.Linear.reset_parameters = lambda self: None  # type: ignore[method-assign]  # no values here
    gc.freeze()
    gc.set_threshold(100_000)
    gc.enable()


def _limit(cpu_seconds: float) -> None:
    """SIGPROF has no handler, so it ends the process even inside a C loop."""
    import psutil

    _, hard = resource.getrlimit(resource.RLIMIT_AS)
    soft = psutil.Process().memory_info().vms + _MAX_BUILD_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (soft if hard < 0 else min(soft, hard), hard))
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)


def _model_type(fields: dict[str, Any], auto: Any) -> str | None:
    """A checkpoint may give a type of its own to a known architecture, as Kimi K2 does."""
    if fields.get("model_type") in auto.CONFIG_MAPPING_NAMES:
        return str(fields["model_type"])
    classes = fields.get("architectures") or ()
    known = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()
    return next((model_type for model_type, name in known if name in classes), None)


def _sanitized(value: Any, activations: set[str]) -> Any:
    if isinstance(value, list):
        return [_sanitized(item, activations) for item in value]
    if not isinstance(value, dict):
        return value
    safe = {
        name: _sanitized(item, activations)
        for name, item in value.items()
        if not _UNSAFE_FIELD.fullmatch(name)
    }
    if isinstance(name := safe.get("hidden_act"), str) and name not in activations:
        safe["hidden_act"] = "silu"  # it has no weights, and the plan reads the stated one
    if "vocab_size" in safe:
        safe["pad_token_id"] = 0  # an embedding refuses one that lies outside it
    return safe


def _resolved(config: Any) -> dict[str, Any]:
    """The config's plain fields, with its class's defaults and aliases."""
    fields = {}
    for name in (*vars(config), *config.attribute_map, "is_encoder_decoder", "layer_types"):
        with suppress(Exception):  # a field that differs from layer to layer raises
            value = getattr(config, name)
            items = value if isinstance(value, list | tuple) else [value]
            if all(isinstance(item, _SCALARS) for item in items):
                fields[name] = value
    return fields


def _ignored_sizes(stated: dict[str, Any], config: Any, modules: dict[str, Any]) -> list[str]:
    """Sizes that only the checkpoint's own code reads: no source of the built classes has them."""
    classes = {*type(config).__mro__[:-1], *map(type, modules.values())}
    files = {
        inspect.getfile(each) for each in classes if each.__module__.startswith("transformers")
    }
    source = b"".join(Path(file).read_bytes() for file in files)
    sizes = (name for name, value in stated.items() if value and _SIZE_FIELD.fullmatch(name[:80]))
    return [name for name in sizes if name.encode() not in source]


def _matters(path: str, module: Any) -> bool:
    """Norms and activations are half of all modules, and tell something only inside experts."""
    has_matrix = any(each is not None and each.ndim > 1 for each in module._parameters.values())
    return bool(module._modules) or has_matrix or ".experts." in path


def _describe(path: str, module: Any) -> dict[str, Any]:
    from torch import nn

    kind = type(module).__name__
    weights = {name: tuple(each.shape) for name, each in module.named_parameters(recurse=False)}
    if kind == "Conv1D":  # GPT-2's linear layer, which is stored as [k, n]
        weights["weight"] = weights["weight"][::-1]
    return {
        "path": path,
        "kind": kind,
        "weights": {} if isinstance(module, nn.Embedding) else weights,
        "attributes": {
            name: value
            for name, value in vars(module).items()
            if isinstance(value, _SCALARS) and not name.startswith("_")
        },
        "is_linear": (isinstance(module, nn.Linear) or kind == "Conv1D") and "weight" in weights,
    }


if __name__ == "__main__":
    main()
