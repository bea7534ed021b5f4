"""What several commands take: a kernel and its fields or a model, a target, a span of time."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tuner.cli.output import say
from tuner.client.lookup import target_of
from tuner.core import registry
from tuner.core.errors import BadInput, quoted
from tuner.core.fields import Shape
from tuner.core.home import Home, write_atomically
from tuner.core.target import Target
from tuner.core.tunable import Tunable
from tuner.devices import cached_devices
from tuner.exchange.gpus import resolve_target

if TYPE_CHECKING:
    from tuner.db import Store
    from tuner.models import ModelPlan


target_option = click.option(
    "--target", metavar="T", help="Such as gfx942:304 or mi300x. By default, the first GPU's."
)


def _length(text: str) -> int:
    """As vLLM reads it: 8k is 8000, and 8K is 8192."""
    match = re.fullmatch(r"([0-9]{1,10}(?:\.[0-9]+)?)([kKmM])|([0-9]{1,10})", text.strip())
    if not match:
        raise click.BadParameter(f"{quoted(text)} is not a length such as 8192, 8K or 1M")
    factors = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}
    return int(match[3] or float(match[1]) * factors[match[2]])


_MODEL_OPTIONS = (
    click.option("--model", metavar="M", help="A config.json, a folder or a Hugging Face name."),
    click.option(
        "--tp", "--tensor-parallel-size", "tp", type=int, metavar="N", help="Tensor-parallel ranks."
    ),
    click.option(
        "--expert-parallel",
        "--enable-expert-parallel",
        "expert_parallel",
        is_flag=True,
        help="Give each rank whole experts.",
    ),
    click.option(
        "--max-model-len", type=_length, metavar="L", help="By default, the model's limit."
    ),
    click.option("--max-num-seqs", type=int, metavar="N", help="Sequences in a step; 1024."),
    click.option(
        "--max-num-batched-tokens", type=_length, metavar="N", help="Tokens in a step; 16384."
    ),
    click.option("--block-size", type=int, metavar="N", help="Tokens in a page of the cache; 16."),
    click.option("--draft-tokens", type=int, metavar="N", help="Of speculative decoding; 0."),
    click.option("--dtype", metavar="D", help="By default, the model's own."),
    click.option("--kv-cache-dtype", metavar="D", help="auto or fp8."),
    click.option("--quantization", metavar="Q", help="fp8, if the server quantizes as it loads."),
    click.option("--every-batch", is_flag=True, help="Also attention's rarer batches."),
    click.option(
        "--for",
        "engine",
        type=click.Choice(["vllm"], case_sensitive=False),
        help="The engine's own kernels, and not tuner's.",
    ),
)


def model_options(command: Any) -> Any:
    """The command takes them as `**model_options`, and hands them to `read_shapes`."""
    for option in reversed(_MODEL_OPTIONS):
        command = option(command)
    return command


def shape_arguments(*, required: bool = True) -> Callable[[Any], Any]:
    kernel = click.argument("kernel", required=required)
    fields = click.argument("fields", nargs=-1, metavar="FIELD=VALUE...")
    return lambda command: kernel(fields(command))


def read_shape(kernel: str, fields: Sequence[str]) -> tuple[Tunable, Shape]:
    tunable, given = registry.find(kernel), {}
    for field in fields:
        name, equals, value = field.partition("=")
        if not equals:
            raise BadInput(f"{quoted(field)} is not FIELD=VALUE")
        if name in given:
            raise BadInput(f"{quoted(name)} is given twice")
        given[name] = value
    return tunable, tunable.shape(given)


def read_plan(model: str, targets: Sequence[Target] = (), **model_options: Any) -> "ModelPlan":
    """Says on stderr what the plan does not cover."""
    from tuner.integrations.vllm import ENGINE
    from tuner.models import plan_model

    forced = ENGINE.forced_in(os.environ.get(ENGINE.variable, ""))
    plan = plan_model(model, forced=forced, targets=targets, **_given(model_options))
    for sentence in plan.uncovered:
        say(f"not covered: {sentence}", aside=True)
    return plan


def model_title(model: str) -> str:
    """Without the folders above it, as a report is made to be passed on."""
    path = Path(model).absolute()
    return path.parent.name if path.name == "config.json" else path.name.removesuffix(".json")


def read_shapes(
    kernel: str | None, fields: Sequence[str], *, model: str | None = None, **model_options: Any
) -> list[tuple[Tunable, Shape]]:
    """The buckets of either a model or one shape, the most costly first."""
    if (kernel is None) == (model is None):
        raise BadInput("give either KERNEL FIELD=VALUE... or --model")
    if kernel is None:
        return read_plan(str(model), **model_options).shapes
    refuse_model_options(model_options)
    tunable, shape = read_shape(kernel, fields)
    return [(tunable, tunable.bucket(shape))]


def refuse_model_options(model_options: Mapping[str, Any]) -> None:
    """For a command that was given no model."""
    if stray := next(iter(_given(model_options)), None):
        flag = "for" if stray == "engine" else stray.replace("_", "-")
        raise BadInput(f"--{flag} goes with --model")


def _given(options: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value for name, value in options.items() if value is not None and value is not False
    }


def read_target(text: str | None, home: Home, store: "Store | None" = None) -> Target:
    """A bare architecture means that of the GPUs here, or of the winners in `store`."""

    def at_hand() -> Iterable[Target]:
        stored = {key.target for key in store.results.versions()} if store else ()
        return [*(device.target for device in cached_devices(home)), *map(Target.parse, stored)]

    return target_of(None, home) if text is None else named_target(text, at_hand)


def named_target(text: str, at_hand: Callable[[], Iterable[Target]]) -> Target:
    target = resolve_target(text, at_hand)
    if ":" not in text and target.vendor != "cpu":
        say(f"{text.strip()} is taken as {target}", aside=True)
    return target


def write_output(path: Path, pieces: Iterable[str]) -> None:
    """To the file that a command was told to write; `-` is stdout, which gets them as they come."""
    if str(path) == "-":
        for piece in pieces:
            click.echo(piece, nl=False)
    elif path.is_dir():
        raise BadInput(f"{path} is a folder; give the name of a file")
    elif path.exists() and not path.is_file():  # a pipe or a device must not be replaced
        with path.open("w", encoding="utf-8") as file:
            file.writelines(pieces)
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path.resolve(), "".join(pieces))
