"""What `tuner bench --model` found: its JSON, its table, and its place in the home."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

from tuner.core.files import read_regular
from tuner.core.home import Home, write_atomically
from tuner.core.target import CPU

FORMAT = 1
HEADERS = ("Workload", "Measure", "Stock", "tuner", "Ratio")

_FOLDER, _FILE = "comparisons", "results.json"
_MAX_FILE_BYTES = 2**20


@dataclass
class Round:
    """The last two are medians over its requests."""

    seconds: float
    first_token_ms: float
    per_token_ms: float


@dataclass
class Timing:
    """Medians of the rounds after the first, whose excess over them is the stall."""

    first_token_ms: float
    per_token_ms: float
    tokens_per_s: float  # of prompts and answers together
    stall_ms: float
    round_seconds: list[float]

    @classmethod
    def of(cls, rounds: Sequence[Round], tokens: int) -> "Timing":
        first, *warm = rounds
        seconds = median(each.seconds for each in warm)
        return cls(
            median(each.first_token_ms for each in warm),
            median(each.per_token_ms for each in warm),
            tokens / seconds,
            1e3 * max(first.seconds - seconds, 0),
            [each.seconds for each in rounds],
        )


@dataclass
class Measured:
    name: str
    requests: int
    prompt_tokens: int
    new_tokens: int
    stock: Timing
    tuner: Timing

    @property
    def speedup(self) -> float:
        return self.tuner.tokens_per_s / self.stock.tokens_per_s

    def __str__(self) -> str:
        rates = f"stock {self.stock.tokens_per_s:.0f}, tuner {self.tuner.tokens_per_s:.0f}"
        return f"{self.name}: {rates} tokens/s"

    def rows(self) -> Iterator[tuple[str, ...]]:
        name = f"{self.name} ({self.requests} × {self.prompt_tokens / self.requests:.0f}"
        name += f" + {self.new_tokens / self.requests:.0f})"
        stock, ours = self.stock, self.tuner
        yield name, "First token, ms", *_times(stock.first_token_ms, ours.first_token_ms)
        yield name, "Per token, ms", *_times(stock.per_token_ms, ours.per_token_ms)
        rates = f"{stock.tokens_per_s:.0f}", f"{ours.tokens_per_s:.0f}"
        yield name, "Tokens/s", *rates, f"{self.speedup:.2f}"
        yield name, "First-round stall, ms", f"{stock.stall_ms:.0f}", f"{ours.stall_ms:.0f}", "-"


@dataclass
class Agreement:
    """Of rows of logits. An error is relative to the norm of the reference's row."""

    rows: int
    same_top: int
    median_error: float
    worst_error: float

    def __str__(self) -> str:
        return (
            f"median error {self.median_error:.2g}, worst {self.worst_error:.2g}; "
            f"the same largest entry in {self.same_top} of {self.rows} rows"
        )


@dataclass
class Comparison:
    model: str
    layers: int | None  # if it was cut
    random_weights: bool
    options: dict[str, Any]  # the user's, as arguments of vLLM's `LLM`
    setting: str  # TUNER_VLLM
    tuning_seconds: float  # TUNER_TUNE
    device: str
    target: str
    versions: dict[str, str]
    date: str = field(default_factory=lambda: f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC")
    limits: dict[str, int] = field(default_factory=dict)
    start_seconds: dict[str, float] = field(default_factory=dict)  # by engine
    verdicts: list[str] = field(default_factory=list)  # whose kernel serves which layers
    workloads: list[Measured] = field(default_factory=list)
    agreement: Agreement | None = None
    problems: list[str] = field(default_factory=list)

    @property
    def speedup(self) -> float:
        return geometric_mean(each.speedup for each in self.workloads)

    def rows(self) -> list[Sequence[str]]:
        starts = (f"{self.start_seconds[engine]:.1f}" for engine in ("stock", "tuner"))
        return [
            *(row for workload in self.workloads for row in workload.rows()),
            ("all", "Tokens/s, geometric mean", "-", "-", f"{self.speedup:.2f}"),
            ("all", "Start, s", *starts, "-"),
        ]

    def notes(self) -> Iterator[str]:
        yield from (f"Failed: {problem}." for problem in self.problems)
        if self.agreement:
            yield f"Logits against stock's: {self.agreement}."
        yield "A workload is requests × prompt + new tokens. Above 1, a ratio favours tuner."
        cut = f", cut to {self.layers} layer{'s' * (self.layers != 1)}," if self.layers else ""
        weights = "random" if self.random_weights else "its own"
        options = "".join(f", {name}={value}" for name, value in self.options.items())
        tuning = f", TUNER_TUNE={self.tuning_seconds:g}" if self.tuning_seconds else ""
        yield f"{self.model}{cut} on {weights} weights: TUNER_VLLM={self.setting}{tuning}{options}."
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        yield f"Measured {self.date} on {self.device} ({self.target}) with {versions}."
        if self.target == str(CPU):
            yield "That was Triton's interpreter, and no GPU: the times mean nothing."

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **asdict(self), "speedup": self.speedup}

    def save(self, folder: Path) -> None:
        write_atomically(folder / _FILE, json.dumps(self.to_json(), indent=2))


def new_folder(home: Home) -> Path:
    """For one run's logs and results. Names sort by time."""
    folder = home.folder(_FOLDER) / f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{os.getpid()}"
    folder.mkdir(exist_ok=True)
    return folder


def latest(home: Home, model: str | None, target: str | None) -> Comparison | None:
    for path in sorted(home.root.glob(f"{_FOLDER}/*/{_FILE}"), reverse=True):
        found = _read(path)
        if found and model in (None, found.model) and target in (None, found.target):
            return found
    return None


def _read(path: Path) -> Comparison | None:
    """None if it is damaged, or from a later release."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError):
        data = json.loads(read_regular(path, _MAX_FILE_BYTES))
        if data.pop("format") == FORMAT:
            del data["speedup"]
            data["workloads"] = [
                Measured(**each | {name: Timing(**each[name]) for name in ("stock", "tuner")})
                for each in data["workloads"]
            ]
            data["agreement"] = data["agreement"] and Agreement(**data["agreement"])
            found = Comparison(**data)
            if found.rows() and [*found.notes(), *found.verdicts]:  # which raise on a wrong type
                return found
    return None


def _times(stock: float, ours: float) -> tuple[str, str, str]:
    return f"{stock:.2f}", f"{ours:.2f}", f"{stock / ours:.2f}" if ours else "-"
