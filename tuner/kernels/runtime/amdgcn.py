"""Dataflow analyses of AMDGCN assembly, for waits that LLVM is known to drop in loops."""

import re
from collections.abc import Callable, Hashable, Iterator
from enum import Flag, auto
from typing import TypeVar

State = TypeVar("State", bound=Hashable)

# A far branch adds its label to the program counter.
_CONTROL_FLOW = r"""
    (?P<barrier> s_barrier(?:_signal)?\b )
    | (?P<label> \.LBB\w+ ):
    | s_branch\ (?P<jump> \.LBB\w+ )
    | (?:s_cbranch\w+\  | s_add\w+\ .*\() (?P<branch> \.LBB\w+ )
    | (?P<end> s_endpgm | s_setpc )
"""
_RELEASE_EVENTS = r"""
    (?P<store> (?:global|buffer|flat)_store (?!.*Folded\ Spill) )
    | (?P<atomic> (?:global|buffer|flat)_atomic )
    | (?P<write_back> buffer_wbl2 )
    | (?P<vmcnt> s_waitcnt\ .*vmcnt\(0\) )
    | (?P<storecnt> (?:s_waitcnt_vscnt\ null, | s_wait_storecnt\w*)\ 0x0\b )
"""
_LDS_EVENTS = r"""
    (?P<store> ds_store )
    | (?P<access> ds_ )
    | (?:s_waitcnt\ .*lgkmcnt\( | s_wait_\w*dscnt\ ) (?P<wait> \w+ )
"""
_MAX_LDS_COUNT = 63


class _Pending(Flag):
    """What stands between a workgroup's stores and their release, on some path through the code."""

    STORES = auto()  # this wave's are in flight
    OTHER_WAVES = auto()  # passed the last barrier with theirs in flight
    DIRTY_L2 = auto()
    WRITE_BACK = auto()  # `buffer_wbl2` is in flight


_RELEASE_PROBLEMS = {
    _Pending.WRITE_BACK: "lacks the wait after buffer_wbl2",
    _Pending.DIRTY_L2: "does not write its L2 back",
    _Pending.STORES | _Pending.OTHER_WAVES: "does not wait for every wave's stores",
}


def release_problem(assembly: str, arch: str) -> str | None:
    """Why an atomic does not release the stores before it."""
    store_wait = "vmcnt" if arch.startswith("gfx9") else "storecnt"
    has_xcds = arch.startswith(("gfx94", "gfx95"))

    def step(pending: _Pending, kind: str, _text: str) -> _Pending:
        if kind == "store":
            pending |= _Pending.STORES | _Pending.DIRTY_L2 if has_xcds else _Pending.STORES
        elif kind == "write_back":
            pending = pending & ~_Pending.DIRTY_L2 | _Pending.WRITE_BACK
        elif kind == store_wait:
            pending &= ~(_Pending.STORES | _Pending.WRITE_BACK)
        elif kind == "barrier":
            pending &= ~_Pending.OTHER_WAVES
            if pending & (_Pending.STORES | _Pending.WRITE_BACK):
                pending |= _Pending.OTHER_WAVES
        return pending

    unreleased = _Pending(0)
    for kind, pending in _reachable(assembly, _RELEASE_EVENTS, _Pending(0), step):
        if kind == "atomic":
            unreleased |= pending
    return next((text for flags, text in _RELEASE_PROBLEMS.items() if unreleased & flags), None)


def has_lds_race(assembly: str, arch: str) -> bool:
    """Whether a wave can reach a barrier before its last store to LDS is done.

    Only RDNA is exposed: a workgroup's waves may lie on two CUs, whose accesses are not in order.
    """

    def step(later: int | None, kind: str, text: str) -> int | None:
        """`later` counts the accesses since a store that is in flight."""
        if kind == "store":
            return 0
        if later is None or (kind == "wait" and int(text, 0) & _MAX_LDS_COUNT <= later):
            return None
        return min(later + (kind == "access"), _MAX_LDS_COUNT)

    return not arch.startswith("gfx9") and any(
        kind == "barrier" and later is not None
        for kind, later in _reachable(assembly, _LDS_EVENTS, None, step)
    )


def _reachable(
    assembly: str, pattern: str, start: State, step: Callable[[State, str, str], State]
) -> Iterator[tuple[str, State]]:
    """Each event, named by its group in `pattern`, with each state in which some path meets it."""
    lines = re.finditer(rf"^\s*(?:{pattern}|{_CONTROL_FLOW})", assembly, re.MULTILINE | re.VERBOSE)
    events = [(str(found.lastgroup), found[found.lastindex or 0]) for found in lines]
    labels = {text: at for at, (kind, text) in enumerate(events) if kind == "label"}
    paths, visited = [(0, start)], set()
    while paths:
        at, state = place = paths.pop()
        if place in visited or at == len(events):
            continue
        visited.add(place)
        kind, text = events[at]
        yield kind, state
        state = step(state, kind, text)
        if kind in ("jump", "branch"):
            paths.append((labels[text], state))
        if kind not in ("jump", "end"):
            paths.append((at + 1, state))
