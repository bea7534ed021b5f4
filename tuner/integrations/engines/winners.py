"""Tuned configs for an engine's own kernels.

A shape gets only its own winner, even an outdated one: the engine's choice for a shape is a better
guess than another shape's winner.
"""

from collections.abc import Mapping
from time import monotonic
from typing import Any

from tuner import client
from tuner.client import reporter
from tuner.client.selector import Selector, SelectorTable
from tuner.compat.triton import cache_folder
from tuner.core.errors import BadInput
from tuner.core.key import Key
from tuner.core.space import INCUMBENT, Config
from tuner.core.target import Target
from tuner.core.tunable import Tunable
from tuner.kernels.runtime.tensors import target_of


class _OwnWinner(Selector):
    """Its first answer holds for good, as a graph that was captured with it does."""

    launches = False

    def __init__(self, tunable: Tunable, fields: Mapping[str, Any], target: Target) -> None:
        super().__init__(tunable, Key.of(tunable, tunable.shape(fields), target), target)
        site = self.site()
        self.config, self.expires = site.own_winner(), 0.0
        site.running = self.config or INCUMBENT

    def report(self, site: client.Site, uses: int, awaited: Config | None) -> None:
        variant = client.Variant(None, cache_folder(), None)
        reporter.submit(lambda: site.report(uses, variant))


_selectors: SelectorTable[tuple[Any, ...], Selector | None] = SelectorTable()


def own_winner(tunable: Tunable, fields: Mapping[str, Any], device: Any) -> Config | None:
    """None leaves the choice to the engine. A shape without a current winner is reported."""
    signature = (tunable.name, device, *fields.values())
    if signature not in _selectors:
        try:
            _selectors[signature] = _OwnWinner(tunable, fields, target_of(device))
        except BadInput:  # such as an activation that tuner has no reference for
            _selectors[signature] = None
    if (selector := _selectors.get(signature)) is None:
        return None
    selector.uses += 1
    if monotonic() > selector.expires:
        selector.review()
    return selector.config
