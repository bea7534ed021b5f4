"""The settings file. configs/settings.toml explains each setting."""

import os
import re
import tomllib
from dataclasses import dataclass, field, fields, replace
from datetime import time
from ipaddress import ip_address
from typing import Any

from tuner.core.errors import BadInput, quoted, summary
from tuner.core.home import Home
from tuner.core.space import TRITON
from tuner.text import read_text

_MAX_FILE_BYTES = 64 * 1024
_WINDOW = re.compile(r"([01]?\d|2[0-3]):([0-5]\d)\s*-\s*([01]?\d|2[0-4]):([0-5]\d)")
_BACKENDS = ("all", TRITON)


def _number(default: float, minimum: float, maximum: float) -> Any:
    return field(default=default, metadata={"range": (minimum, maximum)})


@dataclass(frozen=True)
class Settings:
    trials: int = _number(40, 1, 10_000)
    job_seconds: float = _number(60.0, 0.1, 86_400)
    outdated_searches: int = _number(20, 0, 2**31)
    backends: str = "all"
    compile_seconds: float = _number(90.0, 0.1, 3600)
    trial_seconds: float = _number(20.0, 0.1, 3600)
    compile_workers: int = _number(0, 0, 256)
    memory_fraction: float = _number(0.9, 0.001, 1)
    devices: tuple[int, ...] = ()
    hours: tuple[str, ...] = ()
    wait_for_idle: bool = True
    idle_percent: float = _number(10.0, 0, 100)
    cache_mib: int = _number(2048, 0, 2**24)
    kept_trials: int = _number(500_000, 0, 2**31)
    metrics_port: int = _number(0, 0, 65535)
    metrics_address: str = "127.0.0.1"

    @classmethod
    def load(cls, home: Home) -> "Settings":
        """The file's settings, with TUNER_BACKENDS above them."""
        try:
            settings = cls._parse(read_text(home.settings, _MAX_FILE_BYTES))
        except (FileNotFoundError, NotADirectoryError):
            settings = cls()
        except BadInput as error:
            raise BadInput(f"{home.settings}: {error}") from None
        except (OSError, ValueError, RecursionError) as error:
            raise BadInput(f"{home.settings} is unreadable: {summary(error)}") from None
        if asked := os.environ.get("TUNER_BACKENDS", "").strip():
            return replace(settings, backends=_backends("TUNER_BACKENDS", asked))
        return settings

    @classmethod
    def _parse(cls, text: str) -> "Settings":
        known, values = {setting.name: setting for setting in fields(cls)}, {}
        for spelled, value in tomllib.loads(text).items():
            name = spelled.lower().replace("-", "_")
            if name not in known:
                raise BadInput(f"unknown setting {quoted(spelled)}; known: {', '.join(known)}")
            if name in values:
                raise BadInput(f"{name} is given twice")
            values[name] = _checked(name, value, known[name].type, known[name].metadata)
        return cls(**values)

    def allows_backend(self, backend: str) -> bool:
        return self.backends in ("all", backend)

    def allows_time(self, now: time) -> bool:
        minute = 60 * now.hour + now.minute
        windows = [_window(text) for text in self.hours]
        return not windows or any(
            start <= minute < end if start < end else not end <= minute < start
            for start, end in windows
        )


def _checked(name: str, value: Any, kind: Any, metadata: Any) -> Any:
    if name == "backends":
        return _backends(name, value)
    if kind is bool:
        valid, expected = type(value) is bool, "true or false"
    elif name == "devices":
        valid = type(value) is list and all(type(item) is int and item >= 0 for item in value)
        expected = "a list of device indices, such as [0, 1]"
    elif name == "metrics_address":
        valid, expected = _is_address(value), 'an IP address, such as "127.0.0.1" or "0.0.0.0"'
    elif name == "hours":
        valid = type(value) is list and all(_WINDOW.fullmatch(str(item)) for item in value)
        expected = 'a list of windows, such as ["22:00-06:00"]'
    else:
        minimum, maximum = metadata["range"]
        valid = type(value) in (int, kind) and minimum <= value <= maximum
        expected = f"a {'whole ' * (kind is int)}number from {minimum} to {maximum}"
    if not valid:
        raise BadInput(f"{name} must be {expected}, not {quoted(value)}")
    return tuple(value) if type(value) is list else value


def _is_address(value: Any) -> bool:
    try:
        return type(value) is str and (value == "localhost" or bool(ip_address(value)))
    except ValueError:
        return False


def _backends(name: str, value: Any) -> str:
    if (word := str(value).strip().lower()) not in _BACKENDS:
        raise BadInput(f"{name} must be {' or '.join(_BACKENDS)}, not {quoted(value)}")
    return word


def _window(text: str) -> tuple[int, int]:
    start_hour, start_minute, end_hour, end_minute = map(int, re.findall(r"\d+", text))
    return 60 * start_hour + start_minute, 60 * end_hour + end_minute
