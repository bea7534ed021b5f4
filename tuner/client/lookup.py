"""`tuner.lookup`."""

import re
from time import monotonic
from typing import Any

from tuner.client import session
from tuner.client.fork import fork_guard
from tuner.client.selector import Selector, SelectorTable
from tuner.client.session import Choice
from tuner.client.tracing import traceable
from tuner.core import registry
from tuner.core.errors import BadInput, quoted
from tuner.core.home import Home
from tuner.core.key import Key
from tuner.core.target import CPU, Target


class _Lookup(Selector):
    launches = False


_selectors: SelectorTable[tuple[Any, ...], Selector] = SelectorTable()


@traceable
def lookup(kernel: str, /, *, device: Any = None, **fields: Any) -> Choice:
    """The best config known for this shape, at once. A shape without a winner is reported.

    `device` is an index, "cuda:1", a torch.device or a target; by default the first visible GPU.
    Raises BadInput for an unknown kernel, field or device, and for nothing else.
    """
    # The types tell 1 from True, which are equal as keys, though only one is a size.
    signature = (kernel, device, *fields, *fields.values(), *map(type, fields.values()))
    try:
        selector = _selectors.get(signature)
    except TypeError:
        return _select(kernel, device, fields, 1).choice
    if selector is not None and monotonic() < selector.expires:
        selector.uses += 1
        return selector.choice
    # Made anew, since an autotuned kernel's name can come to mean newer code.
    uses = 1 + (selector.uses if selector else 0)
    selector = _selectors[signature] = _select(kernel, device, fields, uses)
    return selector.choice


def _select(kernel: str, device: Any, fields: dict[str, Any], uses: int) -> Selector:
    # A first lookup imports modules, and a child forked meanwhile would wait for them for ever.
    with fork_guard():
        tunable = registry.find(kernel)
        shape, target = tunable.shape(fields), target_of(device, session.current().home)
        selector = _Lookup(
            tunable, Key.of(tunable, shape, target), target, tunable.split_field_value(shape)
        )
        selector.uses = uses
        selector.review()
        return selector


def target_of(device: Any, home: Home) -> Target:
    spelled = "cuda" if device is None else str(device).strip().lower()
    if spelled == "cpu":
        return CPU
    if spelled.startswith(("gfx", "sm")):
        return Target.parse(spelled)
    from tuner.devices import cached_devices

    targets = {found.index: found.target for found in cached_devices(home)}
    match = re.fullmatch(r"(?:cuda:)?([0-9]{1,4})", spelled)
    index = min(targets) if spelled == "cuda" else int(match[1]) if match else None
    if index not in targets:
        raise BadInput(f"there is no device {quoted(device)}; `tuner devices` lists {len(targets)}")
    return targets[index]
