"""From a model and the command's options to the arguments of vLLM's `LLM`."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tuner.core.dtypes import DTYPES, SHAPE_DTYPES
from tuner.core.errors import BadInput, TunerError, quoted, summary
from tuner.core.fields import Size, dtype_field
from tuner.core.home import Home, write_atomically
from tuner.models.config import Section
from tuner.models.source import load_config

_SIZES = {
    "tp": Size("tp", least=1),
    "max_model_len": Size("max_model_len", least=8),
    "max_num_seqs": Size("max_num_seqs", least=1),
    "max_num_batched_tokens": Size("max_num_batched_tokens", least=1),
    "block_size": Size("block_size", least=1),
}
_DEPTHS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers")
# `LLM` would capture graphs, and tuner compile, for far larger batches than any workload's. The
# length is the top of tuner's buckets, so a longer one would only need a larger cache.
_MAX_SEQS, _MAX_STEP_TOKENS, _MAX_MODEL_LEN = 128, 8192, 32768
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt")


def serving_arguments(given: Mapping[str, Any], extra: Sequence[str]) -> dict[str, Any]:
    """`given` are the model options, and `extra` are NAME=VALUE."""
    found: dict[str, Any] = {
        "tensor_parallel_size" if name == "tp" else name: size.parse(given[name])
        for name, size in _SIZES.items()
        if given[name] is not None
    }
    if given["expert_parallel"]:
        found["enable_expert_parallel"] = True
    if (given["dtype"] or "auto").lower() != "auto":
        found["dtype"] = DTYPES[dtype_field().parse(given["dtype"])].torch
    if (cache := given["kv_cache_dtype"] or "auto").lower() != "auto":
        cache = dtype_field("kv_cache_dtype", SHAPE_DTYPES).parse(cache)
        found["kv_cache_dtype"] = "fp8" if cache == "fp8" else "auto"
    if given["quantization"] is not None:
        found["quantization"] = given["quantization"]
    if drafts := Size("draft_tokens").parse(given["draft_tokens"] or 0):
        found["speculative_config"] = {"method": "ngram", "num_speculative_tokens": drafts}
    return found | dict(map(_argument, extra))


def _argument(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    name = name.lstrip("-").replace("-", "_")
    if not (equals and name.isidentifier()):
        raise BadInput(f"--engine-arg takes NAME=VALUE, not {quoted(text)}")
    try:
        return name, json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        return name, value


def default_arguments(model: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Where they are not vLLM's own. Those that are `given` go over them."""
    text, step = Section(load_config(model)).text_model(), given.get("max_num_batched_tokens")
    found: dict[str, Any] = {
        "max_num_seqs": min(step, _MAX_SEQS) if isinstance(step, int) else _MAX_SEQS,
        "max_num_batched_tokens": _MAX_STEP_TOKENS,
    }
    if given.get("enable_chunked_prefill") is False:  # then a step must hold a whole context
        del found["max_num_batched_tokens"]
    if text.size("max_position_embeddings", 1) > _MAX_MODEL_LEN:
        found["max_model_len"] = _MAX_MODEL_LEN
    if text.get("linear_key_head_dim"):  # FlashInfer's kernel needs nvcc, for minutes
        found["gdn_prefill_backend"] = "triton"
    return found


def model_arguments(model: str, layers: int | None, random: bool, home: Home) -> dict[str, Any]:
    """Weights are random if asked for, if the model is cut, or if it has none."""
    config = load_config(model)
    found: dict[str, Any] = {"skip_tokenizer_init": True}
    if Section(config).get("vision_config"):
        found["language_model_only"] = True
    if not random and layers is None and (checkpoint := _checkpoint(model)):
        return found | {"model": str(checkpoint)}
    if layers is not None:
        _cut(config, layers)
    config.pop("auto_map", None)  # its code is not there
    text = json.dumps(config)
    # The same folder each time, since vLLM keys its compile cache by the path.
    folder = home.folder("models") / hashlib.sha256(text.encode()).hexdigest()[:16]
    folder.mkdir(exist_ok=True)
    write_atomically(folder / "config.json", text)
    return found | {"model": str(folder), "load_format": "dummy"}


def _cut(config: dict[str, Any], layers: int) -> None:
    text = Section(config).text_model()
    depth, fields = text.size("num_hidden_layers"), text.fields
    assert isinstance(fields, dict)
    if not 1 <= layers <= depth:
        raise BadInput(f"--layers must be from 1 to the model's {depth}, not {layers}")
    for name, value in fields.items():
        if name in _DEPTHS:
            fields[name] = layers
        elif isinstance(value, list) and len(value) == depth and not name.endswith("token_id"):
            fields[name] = value[:layers]  # such as layer_types


def _checkpoint(model: str) -> Path | None:
    """The folder of its weights. `load_config` has accepted the name."""
    path = Path(os.path.expanduser(model))  # noqa: PTH111 (pathlib raises for an unknown user)
    if not os.path.lexists(path):
        return _download(model)
    folder = path.parent if path.name == "config.json" else path
    has_weights = folder.is_dir() and any(f.suffix in _WEIGHT_SUFFIXES for f in folder.iterdir())
    return folder.absolute() if has_weights else None


def _download(model: str) -> Path:
    """Here, so that the engines can run offline."""
    from huggingface_hub import snapshot_download

    name, _, revision = model.partition("@")
    advice = "--random-weights needs none"
    try:
        folder = snapshot_download(
            name, revision=revision or None, allow_patterns=["*.json", "*.safetensors"],
            ignore_patterns=["*/*", "consolidated*"],  # the same weights in other formats
        )  # fmt: skip
    except Exception as error:  # the HTTP library, and so its errors, differ between releases
        cause = summary(error)
        raise TunerError(f"{name}'s weights could not be fetched; {advice}: {cause}") from None
    if not any(Path(folder).glob("*.safetensors")):
        raise TunerError(f"no safetensors of {name} could be fetched; {advice}")
    return Path(folder)
