"""Address spaces. Every access is checked against the allocation that it falls in.

Addresses are a flat int64 array with one entry for each access, and data is [access, byte].
"""

import ctypes
from bisect import bisect_right
from typing import NamedTuple

import numpy as np

from support.amdgcn.faults import OutOfBounds
from support.amdgcn.formats import U8, U32
from support.amdgcn.waitcnt import LdsWrites
from support.amdgcn.waves import POISON


class Allocation:
    """Bytes of this process, which the kernel addresses as the host does."""

    def __init__(self, name, array):
        self.name, self._array = name, array
        self.start, self.size = array.ctypes.data, array.nbytes
        self.end, self._windows = self.start + self.size, {}

    @classmethod
    def at(cls, name, address, size):
        return cls(name, np.frombuffer((ctypes.c_uint8 * size).from_address(address), U8))

    def load(self, offsets, size):
        return self._window(size)[offsets].view(U8).reshape(-1, size)

    def store(self, offsets, data):
        window = self._window(data.shape[1])
        window[offsets] = np.ascontiguousarray(data).view(window.dtype)[:, 0]

    def _window(self, size):
        """Overlapping elements of `size` bytes, one at each offset: an access is then one index."""
        if size not in self._windows:
            count = max(self.size - size + 1, 0)
            self._windows[size] = np.ndarray(count, f"V{size}", self._array, strides=1)
        return self._windows[size]


class GlobalMemory:
    def __init__(self, allocations):
        self._allocations = sorted(allocations, key=lambda each: each.start)
        self._starts = [each.start for each in self._allocations]

    def load(self, addresses, size):
        data = np.empty((len(addresses), size), U8)
        for allocation, which in self._split(addresses, size, "load"):
            data[which] = allocation.load(addresses[which] - allocation.start, size)
        return data

    def store(self, addresses, data):
        for allocation, which in self._split(addresses, data.shape[1], "store"):
            allocation.store(addresses[which] - allocation.start, data[which])

    def _split(self, addresses, size, verb):
        """Allocations, each with the index of its addresses. Most instructions touch one."""
        if not len(addresses):
            return []
        lowest, highest = (self._owner(int(a), size, verb) for a in _extremes(addresses))
        if lowest is highest:
            return [(lowest, slice(None))]
        slots = np.searchsorted(self._starts, addresses, "right")
        parts = [slots == slot for slot in np.unique(slots)]
        return [(self._owner(int(addresses[part].max()), size, verb), part) for part in parts]

    def _owner(self, address, size, verb):
        below = self._allocations[bisect_right(self._starts, address) - 1]
        if below.start <= address <= below.end - size:
            return below
        near = min(self._allocations, key=lambda a: max(a.start - address, address - a.end))
        raise OutOfBounds(
            f"a global {verb} of {size} bytes at offset {address - near.start} of {near.name}, "
            f"which has {near.size}"
        )


def _extremes(values):
    return values.min(), values.max()


class PrivateMemory:
    """`size` bytes of poison for each owner: LDS for a workgroup, or scratch for a lane."""

    def __init__(self, name, owners, size):
        self.name, self._size, self._stride = name, size, size + -size % 4
        self.dwords = owners * self._stride // 4
        bytes_ = Allocation(name, np.full(self.dwords, POISON, U32))
        self.load, self.store = bytes_.load, bytes_.store

    def addresses(self, owners, offsets, size):
        """For `load` and `store`."""
        for offset in _extremes(offsets) if len(offsets) else ():
            if not 0 <= offset <= self._size - size:
                raise OutOfBounds(
                    f"an access of {size} bytes at offset {offset} of {self.name}, "
                    f"which has {self._size}"
                )
        return owners * self._stride + offsets


class Memory(NamedTuple):
    """What the resident waves can reach."""

    global_: GlobalMemory
    lds: PrivateMemory
    scratch: PrivateMemory
    lds_writes: dict[int, LdsWrites]  # by queue
