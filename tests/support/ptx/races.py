"""Find accesses to one byte that nothing puts in order.

Two programs are never in order. Two warps of a program are in order if a barrier lies between their accesses, and two
threads of a warp also if the warp's own barrier does. So each of the three levels has actors, and periods in which its
actors must not meet. This doesn't depend on the order in which the simulation happens to run the threads.
"""

import numpy as np

LEVELS = ("programs", "warps", "threads")
_SEVERAL = -1


class Visits:
    """For each level and byte, this holds the last period with a visit, and who visited in that period.

    `places` is [threads, bytes]. `actors` and `periods` are [levels, threads, 1], and periods count from 1.
    """

    def __init__(self, size):
        self._periods = np.zeros((len(LEVELS), size), np.int32)
        self._actors = np.zeros((len(LEVELS), size), np.int32)

    def by_others(self, places, *, actors, periods):
        """Say, for each level, thread and byte, whether another actor has been there in the same period."""
        return (self._periods[:, places] == periods) & (self._actors[:, places] != actors)

    def add(self, places, *, actors, periods):
        shared = self.by_others(places, actors=actors, periods=periods)
        self._periods[:, places] = periods
        self._actors[:, places] = actors
        shared |= self._actors[:, places] != actors  # several of these very threads are at one byte
        level, thread, byte = shared.nonzero()
        self._actors[level, places[thread, byte]] = _SEVERAL
