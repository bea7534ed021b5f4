"""Finds a model's config.json: in a file, in a folder, or on the Hugging Face Hub."""

import json
import os
import re
from pathlib import Path
from typing import Any

from tuner.core.errors import BadInput, TunerError, quoted, summary
from tuner.core.files import read_at_most

LARGEST_CONFIG = 16 * 2**20

_FILE_NAME = "config.json"
_HUB_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@([\w./-]+))?", re.ASCII)


def load_config(model: str) -> dict[str, Any]:
    path = _locate(model)
    try:
        content = read_at_most(path, LARGEST_CONFIG)
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}") from None
    except BadInput as error:
        raise BadInput(f"{path} is no {_FILE_NAME}: {error}") from None
    try:
        config = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise BadInput(f"{path} is not a model's {_FILE_NAME}: it holds no JSON object")
    return config


def _locate(model: str) -> Path:
    if not model.strip():
        raise BadInput(f"the model must be a {_FILE_NAME}, a folder or a Hugging Face name")
    path = Path(os.path.expanduser(model))  # noqa: PTH111 (pathlib raises for an unknown user)
    if os.path.isdir(path):  # noqa: PTH112 (pathlib raises for a name that is too long)
        if not (path / _FILE_NAME).is_file():
            raise BadInput(f"{path} holds no {_FILE_NAME}")
        return path / _FILE_NAME
    if os.path.lexists(path):
        return path
    name = _HUB_NAME.fullmatch(model)
    if name is None or model.lower().endswith(".json"):
        raise BadInput(f"there is no file or folder {quoted(model, 200)}")
    return _download(name[1], name[2])


def _download(name: str, revision: str | None) -> Path:
    """Only config.json is fetched: never weights, and never code."""
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, _FILE_NAME, revision=revision))
    except errors.GatedRepoError:
        raise TunerError(f"{name} is gated: accept its terms, and set HF_TOKEN") from None
    except errors.LocalEntryNotFoundError:
        raise TunerError(
            f"{name} is no file or folder, is not cached, and Hugging Face cannot be reached; "
            f"give the path of its {_FILE_NAME}"
        ) from None
    except errors.RevisionNotFoundError:
        raise BadInput(f"{name} has no revision {quoted(revision)}") from None
    except errors.EntryNotFoundError:
        raise BadInput(f"{name} has no {_FILE_NAME} on Hugging Face") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise BadInput(
            f"{quoted(name)} is no file, folder or Hugging Face model; a private one needs HF_TOKEN"
        ) from None
    except Exception as error:  # the HTTP library, and so its errors, differ between releases
        raise TunerError(f"{name} could not be fetched: {summary(error)}") from None
