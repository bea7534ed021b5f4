"""The one abstraction: an operation that can be tuned."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from tuner.core.errors import BadInput, quoted
from tuner.core.fields import Count, Field, Shape
from tuner.core.space import Config, Space
from tuner.core.target import Target


class Cost(NamedTuple):
    """The least work that one call must do."""

    flops: float
    bytes: float  # read or written once
    memory: float = 0  # held by one set of inputs, where that is more than a call touches


@dataclass(frozen=True)
class Binary:
    """What compiling one launch showed."""

    name: str
    shared_bytes: int
    matrix_unit: bool
    spills: int | None  # registers for each thread; None if the binary does not tell
    registers: int | None = None  # for each thread; on AMD, vector and accumulator registers
    waves_per_simd: int | None = None  # that its registers allow; AMD only


class CostModel(Protocol):
    """Rates the Triton configs of one shape on one target, without compiling them. Internal."""

    def estimate(self, configs: Sequence[Mapping[str, Any]]) -> Any:
        """A numpy array of positive times, in any unit. It must take any point of the axes.

        It has a row for each config, and a column for each guess at the chip's unknown rates.
        """

    def learn(self, config: Mapping[str, Any], binaries: Sequence[Binary]) -> bool:
        """Take in what compiling `config` showed. True if that changes any estimate."""


class Tunable(ABC):
    """Subclass this and register an instance under the entry point group `tuner.tunables`.

    Applications and the daemon import the subclass, so its module should import no torch or
    Triton at the top. Only `inputs`, `input_sets`, `inputs_like`, `run`, `launch`, `reference`,
    `incumbent` and `compile` may use them: those run in workers.
    """

    name: str
    fields: Sequence[Field]
    split_field: str | None = None  # a Count along which a bucket may have several configs

    @abstractmethod
    def default(self, shape: Shape, target: Target) -> Config:
        """A config that is right and launches, for any shape on any target."""

    @abstractmethod
    def space(self, shape: Shape, target: Target) -> Space: ...

    @abstractmethod
    def inputs(self, shape: Shape, device: str) -> Any:
        """Fresh, realistic arguments for `run` and `reference`, from torch's global generator."""

    @abstractmethod
    def run(self, inputs: Any, config: Config) -> Any:
        """The output tensor. Must leave `inputs` as they are, and be capturable in a graph."""

    @abstractmethod
    def reference(self, inputs: Any) -> Any:
        """The right output, in float32, computed without the code under test.

        Or else an object whose `error(output)` gives the relative error of what `run` returns.
        """

    @abstractmethod
    def cost(self, shape: Shape) -> Cost: ...

    def search_cost_model(self, shape: Shape, target: Target) -> CostModel | None:
        """Optional, and internal: the search's prior. Only the daemon asks for it."""
        return None

    def input_sets(self, shape: Shape, device: str, count: int) -> list[Any]:
        """Inputs to rotate through, so that timing finds caches cold. They may share tensors."""
        return [self.inputs(shape, device) for _ in range(count)]

    def launch(self, inputs: Any, config: Config) -> None:
        """Optional: what is timed in place of `run`, if that spends time on restoring `inputs`."""
        self.run(inputs, config)

    @property
    def is_timed_by_launch(self) -> bool:
        return type(self).launch is not Tunable.launch

    def tolerance(self, shape: Shape) -> float:
        """The largest relative error that a winner may have."""
        return {"fp32": 5e-5, "fp16": 1e-3}.get(shape.get("dtype", ""), 5e-3)

    def problem(self, config: Config, shape: Shape, target: Target) -> str | None:
        """Why `config` would be wrong, or could not launch, here. Binds borrowed configs too."""
        return None

    def incumbent(self, shape: Shape) -> Config:
        """Optional: what applications run without a winner, if they do not run the default.

        It is asked in the timing worker. A rival must beat it, and gains are counted from it.
        """
        raise NotImplementedError

    @property
    def has_own_incumbent(self) -> bool:
        return type(self).incumbent is not Tunable.incumbent

    def stock_library(self, shape: Shape, target: Target) -> Config | None:
        """The library that the user would call without tuner. It serves until a winner beats it."""
        return None

    def has_measured_default(self, shape: Shape, target: Target) -> bool:
        """Whether the default has proved a safer choice here than another shape's winner."""
        return False

    def trusts_winner_of(self, bucket: Shape, other: Shape) -> bool:
        """Whether the winner of `other` is safer for `bucket` than a library or such a default."""
        return other == bucket

    @property
    def has_reference(self) -> bool:
        """False if `reference` only takes the majority of the configs on trust."""
        return True

    def fallbacks(self, shape: Shape, target: Target) -> Sequence[Config]:
        """What to try, in order, when even the default does not launch or is not right."""
        return ()

    def sources(self) -> Sequence[Path]:
        """The files whose code decides a config's result. Editing one outdates its winners."""
        return [Path(inspect.getfile(type(self)))]

    def compile(self, shape: Shape, config: Config, target: Target, call: Any) -> list[Binary]:
        """Fill Triton's cache without a GPU: for `call` from a miss, or else for `inputs`.

        Optional. Without it, the timing worker compiles each candidate when it first runs it.
        """
        return []

    def likely_calls(self, shape: Shape, target: Target) -> Sequence[Any]:
        """Optional: calls, as `compile` takes them, that a server yet to start will make."""
        return ()

    def variants(self, shape: Shape) -> Sequence[Shape]:
        """Optional, and internal: calls that share `shape`'s winner, but run other binaries.

        Each is `shape` with further fields, which `inputs` and `compile` heed. A winner must
        compile and be right for all of them, but is not timed on them.
        """
        return ()

    def call_like(self, served: Any, shape: Shape, target: Target) -> Any:
        """Optional, and internal: for `compile`, the call that `run` makes on `inputs_like`."""
        return None

    def inputs_like(self, served: Any, shape: Shape, device: str, count: int) -> list[Any]:
        """Optional, and internal: `input_sets`, laid out as in a server's call in this bucket."""
        return self.input_sets(shape, device, count)

    @property
    def compiles_ahead(self) -> bool:
        return type(self).compile is not Tunable.compile

    def allows(self, config: Config, shape: Shape, target: Target) -> bool:
        """`problem`, for a stored config: one from an older kernel may lack anything."""
        try:
            return self.problem(config, shape, target) is None
        except Exception:
            return False

    def complete(self, shape: dict[str, Any]) -> None:
        """Fill in derived fields, and raise BadInput if fields contradict each other."""
        return

    def bucket(self, shape: Shape) -> Shape:
        """The shape that stands for all that share a winner. It is the one that is searched."""
        return {field.name: field.bucket(shape[field.name]) for field in self.fields}

    def low_end(self, bucket: Shape) -> Shape:
        """The smallest shape in `bucket`. A winner must be right there too."""
        counts = (field for field in self.fields if isinstance(field, Count))
        return {**bucket, **{count.name: count.low_end(bucket[count.name]) for count in counts}}

    def shapes_to_audit(self, bucket: Shape) -> list[Shape]:
        """Both ends of `bucket`, the top first, and then their variants."""
        ends = [bucket] if (low := self.low_end(bucket)) == bucket else [bucket, low]
        return [*ends, *(variant for end in ends for variant in self.variants(end))]

    def shapes_to_race(self, bucket: Shape) -> list[Shape]:
        """The shapes below the top of `bucket` at which its finalists are raced too."""
        low = self.low_end(bucket)
        counts = (field.name for field in self.fields if isinstance(field, Count))
        return [low, {**bucket, **{name: (low[name] + bucket[name]) // 2 for name in counts}}]

    def split_field_value(self, shape: Shape) -> int | None:
        return shape[self.split_field] if self.split_field else None

    def shape(self, given: Mapping[str, Any]) -> Shape:
        """Check a caller's fields and bring them into canonical form."""
        known = {field.name: field for field in self.fields}
        shape: dict[str, Any] = {}
        for spelled, value in given.items():
            name = spelled.strip().lower().replace("-", "_")
            if name not in known:
                raise BadInput(
                    f"{self.name} has no field {quoted(spelled)}; it has {', '.join(known)}"
                )
            if name in shape:
                raise BadInput(f"{name} is given twice")
            if value is not None:
                shape[name] = known[name].parse(value)
        for field in self.fields:
            if field.default is not None:
                shape.setdefault(field.name, field.default)
        if missing := [name for name in known if name not in shape and not known[name].derived]:
            raise BadInput(f"{self.name} needs {', '.join(missing)}")
        self.complete(shape)
        return {name: shape[name] for name in known}
