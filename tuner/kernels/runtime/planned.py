"""What the runtime needs to know of a kernel in order to check, plan and compile its calls."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tuner.core.errors import BadInput, quoted
from tuner.core.fields import Shape
from tuner.core.space import TRITON, Config
from tuner.core.target import Target
from tuner.core.tunable import Binary, Tunable
from tuner.kernels.runtime.plan import Call, Operand, Output, Plan, Unfit


class PlannedTunable(Tunable):
    """A Tunable whose launches are planned as data. No method but `plan` needs Triton or torch."""

    Tensors: Any  # a NamedTuple of the tensor arguments, outputs included
    Options: Any  # a NamedTuple of the others: int, float, bool or str, `| None` or in a tuple
    output_names: Sequence[str] = ("out",)  # those that a call may leave out come last
    other_backends: Sequence[str] = ()
    fills_outputs = True  # False if a call leaves parts of `out=` as they are
    saved_for_backward: Sequence[str] = ()
    scaling_options: Sequence[str] = ()  # they suit a server's values, and not those of `inputs`
    length_operands: Sequence[str] = ()  # their values must agree, so only `inputs` can make them
    # Maps (tensors, options) to the options that a binding is keyed by. It runs on every call.
    canonical_options: Callable[[Any, Any], tuple[Any, ...]] | None = None

    @abstractmethod
    def fields_of(self, call: Call) -> Mapping[str, Any]:
        """The call's shape fields. Raises BadInput if its arguments do not fit together."""

    @abstractmethod
    def outputs(self, call: Call) -> Mapping[str, Output]:
        """The tensors that the call returns, in order. It may already hold some."""

    @abstractmethod
    def example(self, shape: Shape, target: Target) -> Call:
        """The call that `run` makes on `inputs(shape)`, without its outputs."""

    @abstractmethod
    def check(self, config: Config, shape: Shape, target: Target) -> None:
        """Raise BadInput if the config would be wrong, or could not launch, for this shape."""

    @abstractmethod
    def plan(self, call: Call, config: Config, target: Target) -> Plan:
        """The launches of a Triton config that passed `check`. `call` holds its outputs."""

    def takes_layout(self, name: str, operand: Operand) -> bool:
        """If not, the kernel gets a contiguous copy of that tensor."""
        return True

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

    def require_fit(self, call: Call, shape: Shape, config: Config, target: Target) -> None:
        """Raise Unfit if the kernel's rules forbid `config`, or its library cannot serve `call`."""
        if problem := self.problem(config, shape, target):
            raise Unfit(problem)
        if config.backend != TRITON:
            self.check_backend(call, config, target)

    def shape_of(self, call: Call) -> Shape:
        for name in self.Tensors._fields:
            if name not in call.operands and name not in self.Tensors._field_defaults:
                raise BadInput(f"{name} must be a tensor, not None")
        return self.shape(self.fields_of(call))

    def with_outputs(self, call: Call) -> Call:
        """Add the outputs that the caller left to be allocated, and check those it passed."""
        operands = dict(call.operands)
        for name, wanted in self.outputs(call).items():
            given = operands.setdefault(name, Operand.dense(wanted.dtype, *wanted.shape))
            if given[:2] != wanted:
                raise BadInput(
                    f"{name} must be {wanted.dtype} {list(wanted.shape)}, "
                    f"not {given.dtype} {list(given.shape)}"
                )
        return Call(operands, call.options)

    def compile(self, shape: Shape, config: Config, target: Target, call: Any) -> list[Binary]:
        if config.backend != TRITON or target.vendor == "cpu":
            return []
        from tuner.kernels.runtime.offline import compile_plan

        full = self.with_outputs(Call.from_json(call) if call else self.example(shape, target))
        return compile_plan(self.plan(full, config, target), full, target)
