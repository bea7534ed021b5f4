"""`tuner.lookup`."""

import re
from time import monotonic
from typing import Any

from tuner.client import session
from tuner.client.session import RECHECK_SECONDS, Choice, Site
from tuner.core import registry
from tuner.core.errors import BadInput, quoted
from tuner.core.home import Home
from tuner.core.target import CPU, Target

_MOST_ANSWERS = 16384


class _Answer:
    __slots__ = ("choice", "expires", "uses")

    def __init__(self, site: Site, uses: int) -> None:
        self.choice, self.expires, self.uses = site.choice(), monotonic() + RECHECK_SECONDS, 0
        if self.choice.source != "tuned":
            site.report(uses)


_answers: dict[tuple[Any, ...], _Answer] = {}


def lookup(kernel: str, /, *, device: Any = None, **fields: Any) -> Choice:
    """The best config known for this shape, at once. A shape without a winner is reported.

    `device` is an index, "cuda:1", a torch.device or a target; by default the first visible GPU.
    Raises BadInput for an unknown kernel, field or device, and for nothing else.
    """
    # The types tell 1 from True, which are equal as keys, though only one is a size.
    question = (kernel, device, *fields, *fields.values(), *map(type, fields.values()))
    try:
        answer = _answers.get(question)
    except TypeError:
        return _ask(kernel, device, fields, 1).choice
    if answer is not None and monotonic() < answer.expires:
        answer.uses += 1
        return answer.choice
    answer = _ask(kernel, device, fields, 1 + (answer.uses if answer else 0))
    if len(_answers) >= _MOST_ANSWERS:
        _answers.clear()
    _answers[question] = answer
    return answer.choice


def _ask(kernel: str, device: Any, fields: dict[str, Any], uses: int) -> _Answer:
    # A first lookup imports modules, and a child forked meanwhile would wait for them for ever.
    with session.fork_guard():
        tunable, current = registry.find(kernel), session.current()
        shape = tunable.shape(fields)
        return _Answer(current.site(tunable, shape, target_of(device, current.home)), uses)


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
