"""Finds a model's config.json and its quantization: in a file, a folder, or on the Hub."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from tuner.core.errors import BadInput, TunerError, quoted, summary
from tuner.text import read_text

MAX_CONFIG_BYTES = 16 * 2**20

_CONFIG = "config.json"
_MODELOPT_FILE = "hf_quant_config.json"
# Where checkpoints state their quantization beside config.json, and the method that each implies.
_SIDE_FILES = {
    _MODELOPT_FILE: "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "quantization_config.json": "auto-round",
}
_HUB_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@([\w./-]+))?", re.ASCII)


def load_config(model: str) -> dict[str, Any]:
    """A side file stands in for a missing `quantization_config`, as it does in vLLM."""
    if not model.strip():
        raise BadInput(f"the model must be a {_CONFIG}, a folder or a Hugging Face name")
    local = _local_config(model)
    path = local or _download(model, _CONFIG)
    config = _read_object(path)
    if path.name != _CONFIG or _is_complete(config.get("quantization_config")):
        return config
    if not local:
        with suppress(_NoSuchFile, _NotCached):
            _download(model, _MODELOPT_FILE)
    for name, method in _SIDE_FILES.items():
        if os.path.lexists(side := path.with_name(name)):
            return config | {"quantization_config": {"quant_method": method} | _read_object(side)}
    return config


def _is_complete(stated: Any) -> bool:
    """ModelOpt may write only its name into config.json, and the formats into its own file."""
    if not isinstance(stated, dict) or not str(stated.get("quant_method")).startswith("modelopt"):
        return bool(stated)
    is_uniform = str(stated.get("quant_algo")).lower() not in ("none", "mixed_precision")
    return is_uniform or "quantized_layers" in stated or "quantization" in stated


class _NoSuchFile(BadInput):
    pass


class _NotCached(TunerError):
    pass


def _read_object(path: Path) -> dict[str, Any]:
    try:
        content = read_text(path, MAX_CONFIG_BYTES)
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}") from None
    except BadInput as error:
        raise BadInput(f"{path} is not a model's config: {error}") from None
    try:
        config = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise BadInput(f"{path} is not a model's config: it holds no JSON object")
    return config


def _local_config(model: str) -> Path | None:
    path = Path(os.path.expanduser(model))  # noqa: PTH111 (pathlib raises for an unknown user)
    if os.path.isdir(path):  # noqa: PTH112 (pathlib raises for a name that is too long)
        if not (path / _CONFIG).is_file():
            raise BadInput(f"{path} holds no {_CONFIG}")
        return path / _CONFIG
    return path if os.path.lexists(path) else None


def _download(model: str, file: str) -> Path:
    """A revision's files lie side by side in the Hub's cache."""
    match = _HUB_NAME.fullmatch(model)
    if match is None or model.lower().endswith(".json"):
        raise BadInput(f"there is no file or folder {quoted(model, 200)}")
    name, revision = match.groups()
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, file, revision=revision))
    except errors.GatedRepoError:
        raise TunerError(f"{name} is gated: accept its terms, and set HF_TOKEN") from None
    except errors.LocalEntryNotFoundError:
        raise _NotCached(
            f"{name} is no file or folder, is not cached, and Hugging Face cannot be reached; "
            f"give the path of its {_CONFIG}"
        ) from None
    except errors.RevisionNotFoundError:
        raise BadInput(f"{name} has no revision {quoted(revision)}") from None
    except errors.EntryNotFoundError:
        raise _NoSuchFile(f"{name} has no {file} on Hugging Face") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise BadInput(
            f"{quoted(name)} is no file, folder or Hugging Face model; a private one needs HF_TOKEN"
        ) from None
    except Exception as error:  # the HTTP library, and so its errors, differ between releases
        raise TunerError(f"{name} could not be fetched: {summary(error)}") from None
