"""Writes the MoE config files that vLLM and SGLang load.

A config is the winner on that engine's kernel if there is one. Else it is borrowed from another
kernel's winner, and the file says so. For int4 nothing is borrowed: tuner's main loop is too unlike
vLLM's, whose own choice stands in.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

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
from tuner.exchange.engine_files import BUCKETS, ENGINE_SCHEMES, MOE_KERNELS, moe_stems
from tuner.exchange.engine_files import Engine as Engine
from tuner.exchange.gpus import VLLM_ROCM_NAMES, gpus_of
from tuner.exchange.keys import Versions
from tuner.exchange.tiles import EngineConfig
from tuner.kernels.quant.scheme import scheme_of
from tuner.models.layers import layer_text
from tuner.text import read_text

_NOT_MEASURED = "and not measured on this engine's"
BORROWED = f"borrowed from another kernel, {_NOT_MEASURED}"
MEASURED = "measured by tuner on vLLM's kernel"
# An engine takes the nearest count, so one stands in the middle of each bucket too.
TOKEN_COUNTS = tuple(sorted({*BUCKETS, *(3 * bucket // 4 for bucket in BUCKETS if bucket > 16)}))

_NOTE_SUFFIX = ".borrowed.txt"
_MAX_OWN_BYTES = 2**20
_CUDA_KERNEL_ROWS = 6  # for each expert, at most


@dataclass(frozen=True)
class Layer:
    """The winners of one MoE layer on one target, by bucket, for each of the two kernels."""

    target: Target
    on_tuner: dict[int, Winner] = field(default_factory=dict)
    on_vllm: dict[int, Winner] = field(default_factory=dict)

    @property
    def winners(self) -> list[Winner]:
        return [*self.on_vllm.values(), *self.on_tuner.values()]

    @property
    def shape(self) -> Shape:
        return self.winners[0].key.bucket

    @property
    def stand_in(self) -> str:
        """What the configs of buckets without a winner on the engine's kernel are."""
        return (
            "a neighbour's, or vLLM's own choice" if scheme_of(self.shape).is_packed else BORROWED
        )

    @property
    def tokens_on_cuda_kernel(self) -> int:
        """Up to this many, vLLM may run int4 on a CUDA kernel, which Triton's tiles would break."""
        if self.target.vendor != "nvidia" or not scheme_of(self.shape).is_packed:
            return 0
        return int(_CUDA_KERNEL_ROWS * self.shape["experts"] // self.shape["top_k"])

    def __str__(self) -> str:
        return f"{layer_text(registry.find('moe'), self.shape)} on {self.target}"


@dataclass(frozen=True)
class EngineFile:
    path: Path
    text: str
    layer: Layer
    measured: int  # buckets with a winner on this engine's kernel
    borrowed: int  # buckets with another winner's tiles; the rest follow a neighbour or a rule


def moe_layers(winners: Iterable[Winner], engine: Engine = "vllm") -> list[Layer]:
    """Those with the most winners first. A current winner goes before an outdated one."""
    layers: dict[tuple[str, str], Layer] = {}
    of_moe = (winner for winner in winners if winner.key.kernel in MOE_KERNELS)
    is_current = Versions().is_current
    for winner in sorted(of_moe, key=lambda winner: is_current(winner.key)):
        tunable, target = registry.find(winner.key.kernel), Target.parse(winner.key.target)
        bucket = winner.key.bucket
        if not (tunable.allows(winner.config, bucket, target) and _is_exportable(bucket)):
            continue
        if not scheme_of(bucket).is_packed or (engine, tunable.name) == ("vllm", "vllm-moe"):
            layer = layers.setdefault((str(target), layer_text(tunable, bucket)), Layer(target))
            (layer.on_tuner if tunable.name == "moe" else layer.on_vllm)[bucket["m"]] = winner
    ordered = sorted(layers.items(), key=lambda item: (-len(item[1].winners), item[0]))
    return [layer for _, layer in ordered]


def _is_exportable(bucket: Shape) -> bool:
    """A winner of an older kernel may have other fields, and a scheme may have no file name."""
    try:
        return registry.find("moe").shape(bucket) == bucket and scheme_of(bucket) in ENGINE_SCHEMES
    except BadInput:
        return False


def triton_version_of(layers: Sequence[Layer]) -> str:
    """The one that most of the winners were measured on."""
    builds = Counter(winner.key.build for layer in layers for winner in layer.winners)
    if not (found := re.search(r"[0-9]+\.[0-9]+\.[0-9]+", builds.most_common(1)[0][0])):
        raise BadInput("the winners name no version of Triton; give --triton-version")
    return found[0]


def device_names(engine: Engine, target: Target, devices: Sequence[Device]) -> list[str]:
    """What the engine may call a GPU of this target."""
    if target == CPU:
        return ["cpu"]
    local = (device.name for device in devices if device.target == target and device.name)
    here = [re.sub(r"[\s/]+", "_", name.strip()) for name in local]  # as vLLM spells them
    known = [gpu.name for gpu in gpus_of(str(target))]
    if engine == "vllm":
        known += VLLM_ROCM_NAMES.get(str(target), [])
    # On ROCm the engines have names of their own, which may not be the driver's.
    names = here + known if target.vendor == "amd" else here or known
    if not names:
        raise BadInput(f"no GPU of {target} is here or known; name it with --device-name")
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
    aliases: dict[Path, EngineFile] = {}  # a layer's other names yield to any layer's own
    clashes: dict[str, None] = {}
    for layer in layers:
        tiled = {m: found for m, w in layer.on_tuner.items() if (found := _tiled(w, results))}
        measured = sorted(layer.on_vllm) if engine == "vllm" else []
        counts = len(measured), len({*tiled, *layer.on_vllm}) - len(measured)
        pairs = {tokens: _configs(layer, tiled, tokens) for tokens in _token_counts(layer)}
        up, down = ({str(tokens): pair[gemm] for tokens, pair in pairs.items()} for gemm in (0, 1))
        if engine == "vllm":  # its loader drops this one key unread, and raises on any other
            folder, version = Path(), f"{triton_version} ({_origin(measured, layer)})"
            texts = {".json": _json({"triton_version": version, **up})}
        else:
            folder = Path("configs", f"triton_{triton_version.replace('.', '_')}")
            texts = {".json": _json(up), "_down.json": _json(down)}
        for device, (suffix, text) in product(names_of(layer.target), texts.items()):
            stems = moe_stems(engine, layer.shape, device)
            own, *others = (EngineFile(folder / (s + suffix), text, layer, *counts) for s in stems)
            if (first := files.setdefault(own.path, own)).layer is not layer:
                clashes[f"{layer} is left out: its file would be that of {first.layer}"] = None
                continue
            for file in others:
                aliases.setdefault(file.path, file)
    unclaimed = (file for path, file in aliases.items() if path not in files)
    return [*files.values(), *unclaimed], list(clashes)


def _origin(measured: Sequence[int], layer: Layer) -> str:
    if not measured:
        return BORROWED
    if set(measured) >= set(BUCKETS):
        return MEASURED
    return f"{MEASURED} at {', '.join(map(str, measured))} tokens; the others are {layer.stand_in}"


def _token_counts(layer: Layer) -> list[int]:
    """With both sides of the CUDA kernel's limit, so that no count is nearest to the other."""
    last = layer.tokens_on_cuda_kernel
    edges = (*range(1, min(last, 16)), last, last + 1) if last else ()
    return sorted({*TOKEN_COUNTS, *edges})


def _tiled(winner: Winner, results: Results) -> Config | None:
    """The winner, or else the fastest other candidate that an engine's kernel can imitate."""
    if tiles.is_tiled(winner.config):
        return winner.config
    key, tunable = winner.key, registry.find("moe")
    banned, target = results.bans(key), Target.parse(key.target)
    trials = [
        trial
        for trial in results.trials(key)
        if trial.phase is Phase.SEARCH and trial.ok and trial.config not in banned
        if tunable.allows(trial.config, key.bucket, target) and tiles.is_tiled(trial.config)
    ]
    return min(trials, key=lambda trial: trial.time_us or 0).config if trials else None


def _configs(
    layer: Layer, tiled: Mapping[int, Config], tokens: int
) -> tuple[EngineConfig, EngineConfig]:
    bucket = next_power_of_two(tokens)
    near = (bucket, bucket * 2, bucket // 2)
    if tokens <= layer.tokens_on_cuda_kernel:
        return (tiles.untuned_int4(tokens, is_on_cuda_kernel=True),) * 2
    if winner := next((layer.on_vllm[m] for m in near if m in layer.on_vllm), None):
        return (tiles.portable(winner.config, layer.shape),) * 2
    if scheme_of(layer.shape).is_packed:
        return (tiles.untuned_int4(tokens),) * 2
    config = next((tiled[m] for m in near if m in tiled), None)
    return tiles.engine_configs(config, {**layer.shape, "m": bucket}, layer.target)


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
    note = Path(f"{path}{_NOTE_SUFFIX}")
    try:
        text = read_text(path, _MAX_OWN_BYTES)
        is_marked = MEASURED in text or _NOT_MEASURED in text
        return is_marked or digest(text) in read_text(note, _MAX_OWN_BYTES)
    except (OSError, BadInput):
        return False
