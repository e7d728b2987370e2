"""Hold the bytes that a kernel may touch, and check each access to them."""

import numpy as np

from tests.support.ptx.faults import Misaligned, OutOfBounds, Race
from tests.support.ptx.races import LEVELS, Visits

_SPACING = 2**40  # between allocations, so that no overrun of one lands in another


class Allocation:
    """An Allocation is a tensor's storage, or a program's shared memory. Only its `allowed` bytes may be touched."""

    def __init__(self, name, data, *, allowed):
        self.name = name
        self.data = data
        self.allowed = np.full(len(data), allowed)
        self._reads = Visits(len(data))
        self._writes = Visits(len(data))
        self._updates = Visits(len(data))

    def _places(self, offsets, size):
        places = offsets[:, None] + np.arange(size)
        if places.min() < 0 or places.max() >= len(self.data) or not self.allowed[places].all():
            raise OutOfBounds(f"an access within bytes {places.min()} to {places.max()} leaves {self.name}")
        if (offsets % size).any():
            raise Misaligned(f"an access of {size} bytes to {self.name} is at byte {offsets[offsets % size != 0][0]}")
        return places

    def _refuse(self, meetings, what):
        if meetings.any():
            level = LEVELS[meetings.nonzero()[0][0]]
            raise Race(f"two {level} {what} a byte of {self.name} with no barrier between them")

    def load(self, offsets, *, size, **who):
        """Return uint8 [threads, size]. `who` is the threads' actors and periods, as `Visits` takes them."""
        places = self._places(offsets, size)
        self._refuse(self._writes.by_others(places, **who), "write and read")
        self._refuse(self._updates.by_others(places, **who), "update and read")
        self._reads.add(places, **who)
        return self.data[places]

    def store(self, offsets, values, **who):
        """Threads may write the same value to one byte, since their order then doesn't matter."""
        places = self._places(offsets, values.shape[1])
        self._refuse(self._reads.by_others(places, **who), "read and write")
        self._refuse(self._updates.by_others(places, **who), "update and write")
        changes = self.data[places] != values
        self._refuse(self._writes.by_others(places, **who) & changes, "write different values to")
        self.data[places] = values
        if (self.data[places] != values).any():
            raise Race(f"two threads write different values to a byte of {self.name} at once")
        self._writes.add(places, **who)

    def update(self, offsets, values, *, combine, **who):
        """Combine `values` [threads, count] into memory atomically, a thread at a time. Return what each found."""
        places = self._places(offsets, values[0].nbytes)
        self._refuse(self._reads.by_others(places, **who), "read and update")
        self._refuse(self._writes.by_others(places, **who), "write and update")
        self._updates.add(places, **who)
        found = np.empty_like(values)
        for thread, own in enumerate(places):
            found[thread] = self.data[own].view(values.dtype)
            self.data[own] = combine(found[thread], values[thread]).view(np.uint8)
        return found


def shared_memory(size):
    return Allocation("shared memory", np.full(size, 0xFF, np.uint8), allowed=True)  # unwritten floats are NaN


class GlobalMemory:
    """The global memory of one launch has the elements of its tensor arguments, and nothing else."""

    def __init__(self):
        self._allocations = {}  # by the address of the real storage

    def add(self, name, tensor):
        """Return the address at which the kernel finds `tensor`. Its writes go to the tensor itself."""
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self._allocations:
            data = tensor.new_empty(0).byte().set_(storage).numpy()
            self._allocations[storage.data_ptr()] = Allocation(name, data, allowed=False)
        size = tensor.element_size()
        first = tensor.storage_offset() * size
        elements = np.lib.stride_tricks.as_strided(
            self._allocations[storage.data_ptr()].allowed[first:],
            shape=(*tensor.shape, size),
            strides=(*(stride * size for stride in tensor.stride()), 1),
        )
        elements[...] = True
        return (list(self._allocations).index(storage.data_ptr()) + 1) * _SPACING + first

    def locate(self, addresses):
        """Return the allocation that the first address is in or near, and the offset of each address in it."""
        number = round(addresses[0] / _SPACING)
        if not 1 <= number <= len(self._allocations):
            raise OutOfBounds(f"the address {addresses[0]:#x} is near no argument")
        return list(self._allocations.values())[number - 1], addresses - number * _SPACING
