"""Writes the MoE config files that vLLM and SGLang load.

A config is the winner on that engine's kernel if there is one. Else it is borrowed from another
kernel's winner, and the file says so.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from tuner.core import registry
from tuner.core.errors import BadInput, TunerError, quoted
from tuner.core.fields import Shape, next_power_of_two
from tuner.core.home import write_atomically
from tuner.core.key import digest
from tuner.core.space import Config
from tuner.core.target import CPU, Device, Target
from tuner.core.trial import Phase, Winner
from tuner.db.results import Results
from tuner.exchange import tiles
from tuner.exchange.cards import cards_of
from tuner.exchange.engine_files import BUCKETS
from tuner.exchange.keys import is_current
from tuner.exchange.tiles import EngineConfig
from tuner.models.layers import layer_text

Engine = Literal["vllm", "sglang"]

_NOT_MEASURED = "and not measured on this engine's"
BORROWED = f"borrowed from another kernel, {_NOT_MEASURED}"
MEASURED = "measured by tuner on vLLM's kernel"
# An engine takes the nearest count, so one stands in the middle of each bucket too.
TOKEN_COUNTS = tuple(sorted({*BUCKETS, *(3 * bucket // 4 for bucket in BUCKETS if bucket > 16)}))

_NOTE_SUFFIX = ".borrowed.txt"
_FARTHEST_FACTOR = 2


@dataclass(frozen=True)
class Layer:
    """The winners of one MoE layer on one target, by bucket."""

    target: Target
    ours: dict[int, Winner] = field(default_factory=dict)
    vllms: dict[int, Winner] = field(default_factory=dict)  # on vLLM's kernel

    @property
    def winners(self) -> list[Winner]:
        return [*self.vllms.values(), *self.ours.values()]

    @property
    def shape(self) -> Shape:
        return self.winners[0].key.bucket

    def __str__(self) -> str:
        return f"{layer_text(registry.find('moe'), self.shape)} on {self.target}"


@dataclass(frozen=True)
class EngineFile:
    path: Path
    text: str
    layer: Layer
    measured: int  # buckets with a winner on this engine's kernel
    borrowed: int  # buckets with another winner's tiles; the rest follow a neighbour or a rule


def moe_layers(winners: Iterable[Winner]) -> list[Layer]:
    """Those with the most winners first. A current winner goes before an outdated one."""
    layers: dict[tuple[str, str], Layer] = {}
    of_moe = (winner for winner in winners if winner.key.kernel in ("moe", "vllm-moe"))
    for winner in sorted(of_moe, key=lambda winner: is_current(winner.key)):
        tunable, target = registry.find(winner.key.kernel), Target.parse(winner.key.target)
        bucket = winner.key.bucket
        if tunable.allows(winner.config, bucket, target) and _is_whole(bucket):
            layer = layers.setdefault((str(target), layer_text(tunable, bucket)), Layer(target))
            (layer.ours if tunable.name == "moe" else layer.vllms)[bucket["m"]] = winner
    ordered = sorted(layers.items(), key=lambda item: (-len(item[1].winners), item[0]))
    return [layer for _, layer in ordered]


def _is_whole(bucket: Shape) -> bool:
    """A winner of an older kernel may have other fields."""
    try:
        return registry.find("moe").shape(bucket) == bucket
    except BadInput:
        return False


def triton_version_of(layers: Sequence[Layer]) -> str:
    """The one that most of the winners were measured on."""
    builds = Counter(winner.key.build for layer in layers for winner in layer.winners)
    if not (found := re.search(r"[0-9]+\.[0-9]+\.[0-9]+", builds.most_common(1)[0][0])):
        raise BadInput("the winners name no version of Triton; give --triton-version")
    return found[0]


def device_names(engine: Engine, target: Target, devices: Sequence[Device]) -> list[str]:
    """What the engine may call a card of this target."""
    if target == CPU:
        return ["cpu"]
    here = [device.name for device in devices if device.target == target and device.name]
    known = [card.name for card in cards_of(str(target))]
    # On ROCm the engines have names of their own, which may not be the driver's.
    names = here + known if target.vendor == "amd" else here or known
    if not names:
        raise BadInput(f"no card of {target} is here or known; name it with --device-name")
    return list(dict.fromkeys(spelled_for(engine, name) for name in names))


def spelled_for(engine: Engine, name: str) -> str:
    spelled = name.strip().replace(" ", "_")
    if not re.fullmatch(r"[^/,]{1,100}", spelled) or not spelled.isprintable():
        raise BadInput(f"{quoted(name)} cannot stand in a file's name; give another --device-name")
    return "NVIDIA_H200" if engine == "vllm" and "H200" in spelled.split("_") else spelled


def engine_files(
    engine: Engine,
    layers: Sequence[Layer],
    results: Results,
    names_of: Callable[[Target], Sequence[str]],
    triton_version: str,
) -> tuple[list[EngineFile], list[str]]:
    """The files, with relative paths, and a sentence for each layer whose name was taken."""
    files: dict[Path, EngineFile] = {}
    clashes: dict[str, None] = {}
    for layer in layers:
        tiled = {m: found for m, w in layer.ours.items() if (found := _tiled(w, results))}
        measured = sorted(layer.vllms) if engine == "vllm" else []
        counts = len(measured), len({*tiled, *layer.vllms}) - len(measured)
        version = f"{triton_version} ({_origin(measured)})" if engine == "vllm" else triton_version
        pairs = {tokens: _configs(layer, tiled, tokens) for tokens in TOKEN_COUNTS}
        for device in names_of(layer.target):
            for path, text in _render(engine, layer.shape, device, pairs, version):
                first = files.setdefault(path, EngineFile(path, text, layer, *counts))
                if first.layer is not layer:
                    clashes[f"{layer} is left out: its file would be that of {first.layer}"] = None
    return list(files.values()), list(clashes)


def _origin(measured: Sequence[int]) -> str:
    if not measured:
        return BORROWED
    if set(measured) >= set(BUCKETS):
        return MEASURED
    return f"{MEASURED} at {', '.join(map(str, measured))} tokens; the others are {BORROWED}"


def _tiled(winner: Winner, results: Results) -> Config | None:
    """The winner, or else the fastest of its rivals that an engine's kernel can imitate."""
    if tiles.is_tiled(winner.config):
        return winner.config
    key, tunable = winner.key, registry.find("moe")
    banned, target = results.bans(key), Target.parse(key.target)
    rivals = [
        trial
        for trial in results.trials(key)
        if trial.phase is Phase.SEARCH and trial.ok and trial.config not in banned
        if tunable.allows(trial.config, key.bucket, target) and tiles.is_tiled(trial.config)
    ]
    return min(rivals, key=lambda trial: trial.time_us or 0).config if rivals else None


def _configs(
    layer: Layer, tiled: Mapping[int, Config], tokens: int
) -> tuple[EngineConfig, EngineConfig]:
    bucket = next_power_of_two(tokens)
    near = (bucket, bucket * _FARTHEST_FACTOR, bucket // _FARTHEST_FACTOR)
    if winner := next((layer.vllms[m] for m in near if m in layer.vllms), None):
        return (tiles.portable(winner.config, layer.shape),) * 2
    config = next((tiled[m] for m in near if m in tiled), None)
    return tiles.engine_configs(config, {**layer.shape, "m": bucket}, layer.target)


def _render(
    engine: Engine,
    shape: Shape,
    device: str,
    pairs: Mapping[int, tuple[EngineConfig, EngineConfig]],
    triton_version: str,
) -> Iterable[tuple[Path, str]]:
    stem = f"E={shape['experts']},N={shape['n']},device_name={device}"
    if shape["quant"] != "none":
        stem += ",dtype=fp8_w8a8"
    elif shape["dtype"] == "fp32":
        stem += ",dtype=float32"
    if shape["quant"] == "fp8_block":
        stem += ",block_shape=[128,128]" if engine == "vllm" else ",block_shape=[128, 128]"
    up, down = ({str(tokens): pair[gemm] for tokens, pair in pairs.items()} for gemm in (0, 1))
    if engine == "vllm":  # its loader drops this one key unread, and raises on any other
        yield Path(f"{stem}.json"), _json({"triton_version": triton_version, **up})
        return
    if shape["quant"] == "fp8_channel":
        stem += ",per_channel_quant=True"
    folder = Path("configs", f"triton_{triton_version.replace('.', '_')}")
    yield folder / f"{stem}.json", _json(up)
    yield folder / f"{stem}_down.json", _json(down)


def _json(table: Mapping[str, object]) -> str:
    return json.dumps(table, indent=4) + "\n"


def write(engine: Engine, files: Sequence[EngineFile], folder: Path, *, force: bool) -> None:
    """Without `force`, nothing is written if that would replace a file of someone else's."""
    if folder.exists() and not folder.is_dir():
        raise BadInput(f"{folder} must be a folder: an engine's files have fixed names")
    for file in files:
        if not force and (path := folder / file.path).exists() and not _is_ours(path):
            raise TunerError(
                f"{path} is not tuner's, and may be measured on the engine; --force replaces it"
            )
    for file in files:
        path = folder / file.path
        path.parent.mkdir(parents=True, exist_ok=True)
        if engine == "sglang":  # its loader takes token counts and nothing else
            write_atomically(f"{path}{_NOTE_SUFFIX}", _note(path.name, file.text))
        write_atomically(path, file.text)


def _note(name: str, text: str) -> str:
    return f"{name} (digest {digest(text)}) is {BORROWED}.\n"


def _is_ours(path: Path) -> bool:
    text, note = path.read_text(errors="replace"), Path(f"{path}{_NOTE_SUFFIX}")
    if MEASURED in text or _NOT_MEASURED in text:
        return True
    return note.is_file() and digest(text) in note.read_text(errors="replace")
