"""The path that every kernel call takes: one dict hit, one clock reading, then the launch.

Whatever torch must see, in order to trace, differentiate or unwrap it, goes round through a custom
operator and comes back here with plain tensors.
"""

from collections.abc import Hashable, Mapping
from functools import partial
from time import monotonic
from typing import Any

import torch
from torch import Tensor

from tuner.client.selector import SelectorTable
from tuner.compat.torch import may_have_tangents, no_autocast
from tuner.core.errors import BadInput
from tuner.kernels.runtime.binding import REFERENCE, Backend, Binding
from tuner.kernels.runtime.custom_op import CustomOp, as_config, is_plain
from tuner.kernels.runtime.plan import Call
from tuner.kernels.runtime.planned import PlannedTunable
from tuner.kernels.runtime.tensors import Tensors, addresses_of, operand_of, torch_dtype

_is_compiling, _is_grad_enabled = torch.compiler.is_compiling, torch.is_grad_enabled


class Operator:
    """`reference` is a family's module of that name."""

    def __init__(
        self, tunable: PlannedTunable, reference: Any, backends: Mapping[str, Backend]
    ) -> None:
        self.bindings: SelectorTable[Hashable, Binding] = SelectorTable()
        self._tunable, self._canonical = tunable, tunable.canonical_options
        self._reference = reference.reference
        self._backends = {REFERENCE: self._run_reference, **backends}
        self._custom_op = CustomOp(
            tunable, partial(self, is_unwrapped=True), getattr(reference, "backward", None)
        )

    def __call__(
        self,
        tensors: Tensors,
        options: tuple[Any, ...],
        config: Any,
        alias: Hashable = None,
        is_unwrapped: bool = False,
    ) -> Any:
        """The output, or a tuple if there are several. Outputs passed as None are allocated.

        `alias` is a cheaper key under which the caller wants to find a library's binding.
        `is_unwrapped` is for the custom operator: torch has done all that it can to the tensors.
        """
        if not is_unwrapped and (_is_compiling() or may_have_tangents()):
            return self._custom_op(tensors, options, config)
        if config is not None:
            config = as_config(config)
        keyed, addresses = options, [0] * len(tensors)
        is_recording, needs_grad = _is_grad_enabled(), False
        try:
            if self._canonical is not None:
                keyed = self._canonical(tensors, options)
            layout: list[Any] = [keyed, None if config is None else config.text]
            for slot, t in enumerate(tensors):
                if t is not None:
                    if is_recording and t.requires_grad:
                        needs_grad = True
                    addresses[slot] = address = t.data_ptr()
                    layout += (
                        slot, t.shape, t.stride(), t.dtype, t.get_device(),
                        address & 15 if address else None, t.is_neg(), type(t),
                    )  # fmt: skip
            key: Hashable = tuple(layout)
            binding = self.bindings.get(key)
        except (AttributeError, RuntimeError, TypeError):  # the cause is named below
            key = binding = None
        if needs_grad and not is_unwrapped:
            return self._custom_op(tensors, options, config)
        if binding is None:
            if odd := [slot for slot, t in enumerate(tensors) if t is not None and not is_plain(t)]:
                if not is_unwrapped:
                    return self._custom_op(tensors, options, config)
                raise BadInput(f"{self._tunable.Tensors._fields[odd[0]]} has no memory of its own")
            binding = Binding(self._tunable, self._backends, tensors, keyed, config)
            addresses = addresses_of(tensors)
            if key is not None:
                self.bindings[key] = binding
        binding.uses += 1
        if monotonic() > binding.expires:
            binding.review()
        if alias is not None and binding.is_library_call:
            self.bindings[alias] = binding
        return binding.run(tensors, addresses, keyed)

    def _run_reference(self, tensors: Tensors, options: tuple[Any, ...]) -> Any:
        named = zip(self._tunable.Tensors._fields, tensors, strict=True)
        given = {name: tensor for name, tensor in named if tensor is not None}
        scalars = dict(zip(self._tunable.Options._fields, options, strict=True))
        outputs = self._tunable.outputs(Call({n: operand_of(t) for n, t in given.items()}, scalars))
        with no_autocast():
            result = self._reference(**{n: given[n] for n in given.keys() - outputs}, **scalars)
        results = zip(outputs, [result] if isinstance(result, Tensor) else result, strict=True)
        made = tuple(
            given[name].copy_(values) if name in given else values.to(torch_dtype(outputs[name][0]))
            for name, values in results
        )
        return made if len(made) > 1 else made[0]
