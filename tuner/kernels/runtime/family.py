"""A kernel family: one folder, whose files have the same names and jobs as every other's.

tunable.py    the subclass of `Family`, and `TUNABLE`. Lookups import it, so it needs no torch
arguments.py  `Tensors`, `Options`, and the checks that they fit together
config.py     a config's fields, and the rules that it must obey
space.py      the default config, the fallbacks and the search space
cost.py       a config as tile loops, for the search's cost model; only the daemon loads it
kernel.py     the Triton code, and `plan(call, config, target)`; a package if it is large
reference.py  in plain torch: `reference(**arguments)`, `inputs(shape, device)` and perhaps
              `backward(saved, needed, *gradients)`
backends.py   `BACKENDS`, if the family has `other_backends`
api.py        the public function, which hands its arguments to `TUNABLE.operator`

Only tunable.py, kernel.py and reference.py are required.
"""

import inspect
from collections.abc import Sequence
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tuner.core.fields import Shape
from tuner.core.source import import_closure
from tuner.core.space import Config
from tuner.core.target import Target
from tuner.kernels.runtime.plan import Call, Plan
from tuner.kernels.runtime.planned import PlannedTunable

if TYPE_CHECKING:
    from tuner.kernels.runtime.operator import Operator


class Family(PlannedTunable):
    """Its inputs are dicts whose keys are fields of `Tensors` and `Options`.

    Packed weights stand for two of those: the tensor NAME and the option NAME_packing.
    """

    @cached_property
    def operator(self) -> "Operator":
        from tuner.kernels.runtime.operator import Operator

        backends = self._module("backends").BACKENDS if self.other_backends else {}
        return Operator(self, self._module("reference"), backends)

    def sources(self) -> Sequence[Path]:
        kernel = Path(inspect.getfile(type(self))).with_name("kernel")
        file = kernel / "__init__.py"
        if not file.exists():
            file = kernel.with_suffix(".py")
        return import_closure(self._name_of("kernel"), file)

    def plan(self, call: Call, config: Config, target: Target) -> Plan:
        plan: Plan = self._kernel.plan(call, config, target)
        return plan

    def inputs(self, shape: Shape, device: str) -> Any:
        return self._module("reference").inputs(shape, device)

    def call_like(self, served: Any, shape: Shape, target: Target) -> Any:
        from tuner.kernels.runtime.layouts import example_like

        return example_like(self, Call.from_json(served), shape, target).to_json()

    def inputs_like(self, served: Any, shape: Shape, device: str, count: int) -> list[Any]:
        from tuner.kernels.runtime.relayout import relaid
        from tuner.kernels.runtime.tensors import target_of

        target = target_of(device)
        example, wanted = self.example(shape, target), self.call_like(served, shape, target)
        sets = self.input_sets(shape, device, count)
        return relaid(sets, example, Call.from_json(wanted), device)

    def reference(self, inputs: Any) -> Any:
        return self._module("reference").reference(**self.unpacked(inputs))

    def run(self, inputs: Any, config: Config) -> Any:
        given = self.unpacked(inputs)
        tensors, options = (
            tuple(kind(**{name: given[name] for name in kind._fields if name in given}))
            for kind in (self.Tensors, self.Options)
        )
        return self.operator(tensors, options, config)

    def unpacked(self, inputs: Any) -> dict[str, Any]:
        """With the two fields that stand for each of its packed weights."""
        arguments = dict(inputs)
        for name, value in inputs.items():
            if hasattr(value, "packing"):
                arguments |= {name: value.data, f"{name}_packing": value.packing}
        return arguments

    @cached_property
    def _kernel(self) -> Any:
        return self._module("kernel")

    def _module(self, name: str) -> Any:
        return import_module(self._name_of(name))

    def _name_of(self, module: str) -> str:
        return f"{type(self).__module__.rpartition('.')[0]}.{module}"
