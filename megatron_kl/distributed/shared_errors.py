"""Tell every rank of an error in code that may have collectives of its own."""

import contextlib
import json
import uuid
from collections.abc import Iterator

import torch.distributed as dist

from megatron_kl._support import USER_ERRORS
from megatron_kl.distributed import groups


class SharedErrors:
    """As `groups.failing_together`, but a rank that fails waits for nobody. Making one is a collective over `group`.

    Its peers may be inside a broadcast of the user's that it will never join, so it can't make a collective. It
    leaves the error in the job's store and raises at once, and the ranks that get through the block read it there.
    """

    def __init__(self, group: groups.Group) -> None:
        self._name = groups.gather_objects(f"megatron_kl/{uuid.uuid4().hex}", group)[0]
        self._size = groups.size(group)
        self._rank = groups.rank(group)
        self._round = 0

    @contextlib.contextmanager
    def block(self) -> Iterator[None]:
        """Every rank enters it equally often. It ends without an error only if it does so on all of them."""
        if self._size == 1:
            yield
            return
        store = dist.distributed_c10d._get_default_store()
        before = f"{self._name}/{self._round}"
        self._round += 1
        now = f"{self._name}/{self._round}"
        try:
            yield
        except Exception as error:
            with contextlib.suppress(RuntimeError):  # the store may have gone with a rank that failed earlier
                store.compare_set(f"{now}/error", "", self._described(error))
            raise
        if store.add(f"{now}/through", 1) == self._size:
            store.delete_key(f"{before}/through")
            store.delete_key(f"{before}/error")
            store.set(f"{now}/error", json.dumps(None))
        failure = json.loads(store.get(f"{now}/error"))  # waits for the first error, or for the last rank
        if failure is not None:
            raise (ValueError if failure["is_users"] else RuntimeError)(failure["message"])

    def _described(self, error: Exception) -> str:
        message = f"rank {self._rank} failed with {type(error).__name__}: {error}"
        return json.dumps({"is_users": isinstance(error, USER_ERRORS), "message": message})
