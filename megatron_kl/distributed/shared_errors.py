"""Tell every rank of an error in code that may have collectives of its own."""

import contextlib
import json
import time
import uuid
from collections.abc import Iterator

import torch.distributed as dist

from megatron_kl._support import USER_ERRORS
from megatron_kl.distributed import groups

_ALL_ARRIVED = "null"
_POLL_SECONDS = 0.01


def _store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


class SharedErrors:
    """The ranks agree on whether all of them have reached a point, through the job's store and with no collective.

    A rank that fails can't make a collective, since its peers may be inside one of the user's. So each round has one
    outcome in the store, which is written once: by the last rank to arrive, or by the first to fail or to give up.
    Making a SharedErrors is a collective over `group`, and every rank has to take part in every round.
    """

    def __init__(self, group: groups.Group) -> None:
        self._name = groups.gather_objects(f"megatron_kl/{uuid.uuid4().hex}", group)[0]
        self._size = groups.size(group)
        self._rank = groups.rank(group)
        self._round = 0

    @contextlib.contextmanager
    def block(self) -> Iterator[None]:
        """Run a block that ends well only if it does so on all ranks. A rank that fails raises at once."""
        if self._size == 1:
            yield
            return
        outcome = self._next_round()
        try:
            yield
        except Exception as error:
            with contextlib.suppress(RuntimeError):  # the store may have gone with a rank that failed earlier
                self._report(outcome, error)
            raise
        self._arrive(outcome)
        failure = json.loads(_store().get(outcome))  # waits for the first error, or for the last rank
        if failure is not None:
            raise (ValueError if failure["is_users"] else RuntimeError)(failure["message"])

    def all_arrive(self, *, timeout: float | None = None) -> bool:
        """Return whether a collective that cleans up after an exception can go ahead.

        With a `timeout`, wait that many seconds for the other ranks, and then call it off. Without one, don't wait.
        """
        if self._size == 1:
            return True
        outcome = self._next_round()
        self._arrive(outcome)
        deadline = time.monotonic() + (timeout or 0)
        while not _store().check([outcome]):
            if timeout is None:
                return True
            if time.monotonic() > deadline:
                self._report(outcome, TimeoutError("the other ranks didn't arrive"))
            time.sleep(_POLL_SECONDS)
        return _store().get(outcome).decode() == _ALL_ARRIVED

    def _next_round(self) -> str:
        """Return the key of the next round's outcome."""
        self._round += 1
        return f"{self._name}/{self._round}"

    def _arrive(self, outcome: str) -> None:
        if _store().add(f"{outcome}/arrived", 1) == self._size:
            previous = f"{self._name}/{self._round - 1}"
            _store().delete_key(previous)
            _store().delete_key(f"{previous}/arrived")
            _store().compare_set(outcome, "", _ALL_ARRIVED)

    def _report(self, outcome: str, error: Exception) -> None:
        message = f"rank {self._rank} failed with {type(error).__name__}: {error}"
        _store().compare_set(outcome, "", json.dumps({"is_users": isinstance(error, USER_ERRORS), "message": message}))
