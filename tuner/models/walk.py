"""Walks a model's modules. Each matrix becomes a part of a call, or is named as left out."""

import re

from tuner.core.errors import BadInput
from tuner.models.attention import Mixers, is_recurrent
from tuner.models.calls import Calls
from tuner.models.config import Section
from tuner.models.experts import add_experts
from tuner.models.modules import Module, in_every_block
from tuner.models.projections import (
    RECURRENT_FUSIONS,
    Scope,
    add_head,
    add_projections,
    linears_of,
)

_TOWER = re.compile(r"visual|vision_(tower|model|encoder)|image_encoder")
_OTHER_MODALITY = re.compile(
    r"(?!merger).*(audio|speech|vision|visual|image|vqmodel|projector|connector|aligner).*"
)
_CROSS_ATTENTION = re.compile(r"cross_?att(n|ention)|encoder_attn|EncDecAttention")
_NOT_PLANNED = "Only the text model and a vision tower's blocks are planned"


def add_model(calls: Calls) -> None:
    _Walk(calls).run(calls.model.root, Scope(calls.serving.token_counts()))
    if calls.model.text.flag("is_encoder_decoder"):
        calls.notes.append("Cross-attention and the encoder are left out.")


class _Walk:
    def __init__(self, calls: Calls) -> None:
        self._calls, self._model, self._mixers = calls, calls.model, Mixers(calls)
        self._planned: set[Module] = set()

    def run(self, root: Module, scope: Scope) -> None:
        self._visit(root, scope)
        self._mixers.finish()

    def _visit(self, module: Module, scope: Scope) -> None:
        children = [each for each in module.children.values() if self._admit(each, module, scope)]
        if scope.is_tower and "merger" in module.name:
            scope = self._merged(scope)
        linears = {
            name: linear
            for name, linear in linears_of(module).items()
            if linear not in self._planned
        }
        self._planned.update(linears.values())
        if is_recurrent(module):
            rows = self._mixers.add_recurrent(module)
            add_projections(self._calls, linears, scope, rows, RECURRENT_FUSIONS)
            children = [each for each in children if each.kind != "Conv1d"]
        else:
            rows = self._mixers.add_attention(module, linears, scope)
            add_projections(self._calls, linears, scope, rows)
        for name in () if module.is_linear else module.matrices():
            path = module.path if name == "weight" else f"{module.path}.{name}"
            self._calls.leave_out(
                path, "Of the weights, only linear layers and experts are planned"
            )
        for child in children:
            self._visit(child, scope)

    def _admit(self, module: Module, holder: Module, scope: Scope) -> bool:
        """Whether the walk goes into it. If not, it has been planned whole, or left out."""
        if not scope.is_tower and _TOWER.fullmatch(module.name):
            self._add_tower(module)
        elif problem := self._problem(module, scope):
            if any(each.matrices() for each in module.walk()):
                self._calls.leave_out(module.path, problem)
        elif module.path == self._model.head and module.is_linear:
            add_head(self._calls, module)
        elif module.name == "experts":
            add_experts(self._calls, module, holder)
        else:
            return True
        self._planned.add(module)
        return False

    def _problem(self, module: Module, scope: Scope) -> str | None:
        is_outside_blocks = module.block is None and not any(
            each.block is not None for each in module.walk()
        )
        if scope.is_tower:
            return _NOT_PLANNED if is_outside_blocks and "merger" not in module.path else None
        if _OTHER_MODALITY.fullmatch(module.name):
            return _NOT_PLANNED
        if self._model.is_encoder and is_outside_blocks:
            return "An encoder is planned without its task head"
        is_encoder = module.name == "encoder" and self._model.text.flag("is_encoder_decoder")
        if is_encoder or _CROSS_ATTENTION.fullmatch(module.name):
            return "Only a decoder's self-attention and MLPs are planned"
        return None

    def _add_tower(self, tower: Module) -> None:
        """A tower that cannot be planned does not stand in the way of the text model."""
        if not self._model.config.get("vision_config"):
            self._calls.leave_out(tower.path, "The config has no vision_config")
            return
        calls = Calls(self._model, self._calls.serving, self._calls.quantization)
        scope = Scope(calls.serving.patch_counts(), True, tower.kind.startswith("Gemma4"))
        try:
            _Walk(calls).run(tower, scope)
        except BadInput as error:
            name = in_every_block(tower.path)
            self._calls.notes.append(f"The vision tower ({name}) is left out: {error}.")
        else:
            self._calls.merge(calls)

    def _merged(self, scope: Scope) -> Scope:
        """A merger makes one token of each square of patches."""
        vision = self._model.config.section("vision_config") or Section({})
        patches = vision.size("spatial_merge_size", 2) ** 2
        counts = self._calls.serving.patch_counts()
        return scope._replace(token_counts=[max(count // patches, 1) for count in counts])
