"""Whether every rank has reached a point, found out without a collective."""

import time
import uuid

import torch.distributed as dist

from megatron_kl.distributed import groups

_GAVE_UP = 1 << 32  # more than there are ranks
_POLL_SECONDS = 0.01


class RollCall:
    """A counter in the job's store, for a rank that has an exception in hand and needs a collective to clean up.

    The others may be inside a collective of the user's, with which that one would be paired. So the rank first asks
    whether they are all coming. Making one is a collective over `group`.
    """

    def __init__(self, group: groups.Group) -> None:
        self._name = groups.gather_objects(f"megatron_kl/{uuid.uuid4().hex}", group)[0]
        self._size = groups.size(group)
        self._round = 0

    def answer(self, *, patience: float | None = None) -> bool:
        """Whether the collective goes ahead. Every rank calls this once in each round, and all get the same answer.

        With `patience`, wait that many seconds for all the others, and then call it off. Without, don't wait.
        """
        if self._size == 1:
            return True
        store = dist.distributed_c10d._get_default_store()
        self._round += 1
        key = f"{self._name}/{self._round}"
        present = store.add(key, 1)
        if present == self._size:
            store.delete_key(f"{self._name}/{self._round - 1}")
        if present > _GAVE_UP or patience is None:
            return present < _GAVE_UP
        deadline = time.monotonic() + patience
        while present < self._size and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            present = store.add(key, 0)
        if present < self._size:
            present = store.add(key, _GAVE_UP) - _GAVE_UP  # the last rank may have come just now
        return present == self._size
