"""The base of the built-in Tunables: those whose launches are planned as data."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from tuner.core.errors import BadInput, quoted
from tuner.core.fields import Shape
from tuner.core.space import TRITON, Config
from tuner.core.target import Target
from tuner.core.tunable import Binary, Tunable
from tuner.kernels.runtime.plan import Call, Operand, Plan


class PlannedTunable(Tunable):
    tensors: Sequence[str]  # the tensor arguments in the dispatcher's order, outputs included
    options: Sequence[str] = ()  # the scalar arguments, likewise
    other_backends: Sequence[str] = ()

    @abstractmethod
    def fields_of(self, call: Call) -> Mapping[str, Any]:
        """The call's shape fields. Raises BadInput if its arguments do not fit together."""

    @abstractmethod
    def outputs(self, call: Call) -> Mapping[str, Operand]:
        """The dense tensors that the call returns, in order. It may already hold some."""

    @abstractmethod
    def example(self, shape: Shape, target: Target) -> Call:
        """The call that `run` makes on `inputs(shape)`, without its outputs."""

    @abstractmethod
    def check(self, config: Config, shape: Shape, target: Target) -> None:
        """Raise BadInput if the config would be wrong, or could not launch, for this shape."""

    @abstractmethod
    def plan(self, call: Call, config: Config, target: Target) -> Plan:
        """The launches of a Triton config that passed `check`. `call` holds its outputs."""

    def check_call(self, call: Call, target: Target) -> None:
        """Raise BadInput if no config could serve this call on this target."""
        return

    def check_backend(self, call: Call, config: Config, target: Target) -> None:
        """Raise Unfit if the config's backend, which is not Triton, cannot serve this call."""
        return

    def problem(self, config: Config, shape: Shape, target: Target) -> str | None:
        if config.backend not in (backends := (TRITON, *self.other_backends)):
            return f"backend must be one of {', '.join(backends)}, not {quoted(config.backend)}"
        try:
            self.check(config, shape, target)
        except BadInput as error:
            return str(error)
        return None

    def with_outputs(self, call: Call) -> Call:
        """Add the outputs that the caller left to be allocated, and check those it passed."""
        outputs = self.outputs(call)
        for name, wanted in outputs.items():
            given = call.operands.get(name, wanted)
            if (given.dtype, given.shape) != (wanted.dtype, wanted.shape):
                raise BadInput(
                    f"{name} must be {wanted.dtype} {list(wanted.shape)}, "
                    f"not {given.dtype} {list(given.shape)}"
                )
            if any(n > 1 and not step for n, step in zip(given.shape, given.strides, strict=True)):
                raise BadInput(f"{name} is expanded, so its elements share memory")
        return Call({**outputs, **call.operands}, call.options)

    def compile(self, shape: Shape, config: Config, target: Target, call: Any) -> list[Binary]:
        if config.backend != TRITON or target.vendor == "cpu":
            return []
        from tuner.kernels.runtime.offline import compile_plan

        full = self.with_outputs(Call.from_json(call) if call else self.example(shape, target))
        return compile_plan(self.plan(full, config, target), full, target)
