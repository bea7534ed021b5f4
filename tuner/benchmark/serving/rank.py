"""What runs in each of vLLM's ranks, which imports this module before it loads the model."""

import zlib
from itertools import count
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from vllm.model_executor.model_loader import dummy_loader, register_model_loader

from tuner.benchmark.serving.weights import randomize

_LAYOUT = "tuner_random_layout"


@register_model_loader("dummy")
class RandomLoader(dummy_loader.DummyModelLoader):  # type: ignore[misc]
    """Draws the weights before the engine repacks them, which each kernel does in its own way."""

    _quantized = count()

    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        weights = {name: each for name, each in model.named_parameters() if not each.is_meta}
        super().load_weights(model, model_config)
        randomize(weights)
        layout = sorted((name, tuple(each.shape)) for name, each in weights.items())
        vars(model)[_LAYOUT] = zlib.crc32(repr(layout).encode())

    def _process_online_quant_layer(self, *arguments: Any) -> None:
        """Weights that are quantized as they load exist only during this call."""

        def draw(tensor: torch.Tensor, **_: Any) -> None:
            randomize({f"{next(self._quantized)}.weight": tensor})

        with patch.object(dummy_loader, "initialize_single_dummy_weight", draw):
            super()._process_online_quant_layer(*arguments)


class Rank:
    """Mixed into vLLM's worker, as its `worker_extension_cls`."""

    def tuner_record_logits(self: Any) -> None:
        """From now on each step's token is forced, so both engines see the same sequences."""
        model = self.get_model()
        self.tuner_logits: list[torch.Tensor] = []
        compute = model.compute_logits

        def record(*args: Any, **kwargs: Any) -> Any:
            if (logits := compute(*args, **kwargs)) is not None:
                self.tuner_logits.append(logits.to("cpu", torch.float32, copy=True))
                # Tokens repeat, so that an n-gram drafter has something to propose.
                logits.zero_()[:, logits.shape[1] // 2 + len(self.tuner_logits) % 3] = 1
            return logits

        model.compute_logits = record

    def tuner_save_logits(self: Any, path: str) -> int | None:
        """Returns a digest of the random weights' names and shapes."""
        if self.rank == 0:
            np.save(path, torch.cat(self.tuner_logits).numpy())
        return getattr(self.get_model(), _LAYOUT, None)
