"""Ranks and loader workers: which of them this process is, and the little that they share.

Users' pickles hold `Ranks`, `Shared` and `Mailbox`, so these keep their names and their attributes.
"""

from __future__ import annotations

import multiprocessing.context
import os
import pickle
import threading
import time
import zlib
from collections.abc import Callable, Sequence
from multiprocessing.sharedctypes import RawArray
from typing import Any, TypeVar

import torch.distributed as dist
from torch.utils.data import get_worker_info

from tfstream import limits
from tfstream.adapters.torch.private_apis import collective_count
from tfstream.client.arguments import rank_of
from tfstream.client.waiting import log
from tfstream.errors import BadArgument

T = TypeVar("T")

_MAILBOX_BYTES = limits.CONDITION_CHARACTERS + 256 * limits.KIB
_WATCH_SECONDS = 0.5
_QUIET_SECONDS = 10.0  # how long a rank waits for the others before it logs a warning
_WAITING = (
    "tfstream: rank %d is waiting for the other ranks to make this StreamDataset too, or for rank 0 to find its range. "
    "All ranks must make it together: not inside main_process_first(), and not on one rank only. "
    "For one rank alone, give it world_size=1"
)
_watched: set[int] = set()  # the ids of processes with a watchdog; a fork copies this set but not the thread


class Ranks:
    """The rank and the world size that were given, or else those of `torch.distributed`."""

    _group: Any = None  # None is the default group. A group cannot be pickled, so every copy has None

    def __init__(self, rank: int | None, world_size: int | None, group: Any = None) -> None:
        self._group = group
        self._given = world_size is not None
        if rank is not None and world_size is None:
            raise BadArgument("rank needs a world_size. Leave out both to take them from torch.distributed")
        if rank is None and world_size not in (None, 1):
            found = _distributed_ranks(group)
            if found is None or found[1] != world_size:
                raise BadArgument(f"world_size={world_size!r:.80} needs a rank")
            rank = found[0]
        self._pair = rank_of(rank or 0, 1 if world_size is None else world_size)
        if group is not None and not self._given:
            self._given = True
            self._pair = _distributed_ranks(group) or self._pair

    def now(self) -> tuple[int, int]:
        if not self._given:
            self._pair = _distributed_ranks(None) or self._pair
        return self._pair

    @property
    def group(self) -> Any:
        return self._group

    def collectives(self) -> int:
        """How many collective calls, such as DDP's all-reduce, this rank has made with the others. 0 if unknown."""
        return collective_count(self._group or dist.group.WORLD) if in_process_group() else 0

    def __getstate__(self) -> dict[str, Any]:
        self.now()  # a spawned worker has no process group to ask
        return {**vars(self), "_group": None}


def in_process_group() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _distributed_ranks(group: Any) -> tuple[int, int] | None:
    if not (dist.is_available() and dist.is_initialized()):
        return None
    return dist.get_rank(group), dist.get_world_size(group)


def decided_by_rank_0(decide: Callable[[bool], T], ranks: tuple[int, int], group: Any) -> T:
    """Runs `decide(True)` on rank 0, and returns its result or raises its error on every rank of the group.

    If `ranks` are not those of a process group, each rank runs `decide(False)` for itself.
    """
    if ranks[1] == 1 or ranks != _distributed_ranks(group):
        return decide(False)
    answer: list[Any] = [None, None]
    if ranks[0] == 0:
        try:
            answer[0] = decide(True)
        except Exception as error:
            answer[1] = error
    notice = threading.Timer(_QUIET_SECONDS, log.warning, (_WAITING, ranks[0]))
    notice.start()
    try:
        dist.broadcast_object_list(answer, 0 if group is None else dist.get_global_rank(group, 0), group)
    finally:
        notice.cancel()
        notice.join()
    if answer[1] is not None:
        raise answer[1]
    result: T = answer[0]
    return result


def worker_of() -> tuple[int, int]:
    """The number of this loader worker, and how many there are. The trainer counts as the only worker."""
    info = get_worker_info()
    return (0, 1) if info is None else (info.id, info.num_workers)


def exit_with_trainer() -> None:
    """In a loader worker, ends the process once its trainer is gone.

    PyTorch checks for that only between batches, and the next batch of a live stream may never come.
    """
    trainer = multiprocessing.parent_process()
    parent = os.getppid()
    if get_worker_info() is None or trainer is None or os.getpid() in _watched:
        return
    _watched.add(os.getpid())

    def watch() -> None:
        # Neither test is enough: forked siblings keep `is_alive` true, and a fork server outlives the trainer.
        while os.getppid() == parent and trainer.is_alive():
            time.sleep(_WATCH_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, name="tfstream-trainer", daemon=True).start()


class Shared:
    """Integers in memory that the trainer shares with its loader workers. Any other pickle or copy gets its own."""

    def __init__(self, values: Sequence[int]) -> None:
        self.values: Any = RawArray("q", list(values))

    def __reduce_ex__(self, protocol: Any) -> Any:
        if multiprocessing.context.get_spawning_popen() is None:
            return Shared, (self.values[:],)
        return super().__reduce_ex__(protocol)


class Mailbox:
    """The last value that the trainer has posted, for its loader workers. Any other pickle or copy gets its own.

    There is no lock, which a killed worker could leave held. A checksum shows a worker that a post is under way.
    """

    def __init__(self, value: Any = None) -> None:
        self._header: Any = RawArray("q", 3)  # the post's serial number, its length and its checksum
        self._data = RawArray("B", _MAILBOX_BYTES)
        self._serial = 0  # of `value`
        self.value: Any = None  # as this process last posted or fetched it
        if value is not None:
            self.post(value)

    def post(self, value: Any) -> None:
        data = pickle.dumps(value)
        if len(data) > len(self._data):
            raise BadArgument(
                f"this condition or position takes {len(data)} bytes, and {len(self._data)} can be passed to loader "
                "workers. To choose very many episodes, annotate them"
            )
        memoryview(self._data).cast("B")[: len(data)] = data
        self._serial += 1
        self._header[1:] = len(data), zlib.crc32(data)
        self._header[0] = self._serial
        self.value = value

    def fetch(self) -> bool:
        """Brings `value` up to date. Returns whether there was a new post."""
        if self._header[0] == self._serial:
            return False
        serial, length, checksum = self._header[:]
        data = bytes(memoryview(self._data)[:length])
        if zlib.crc32(data) != checksum:
            return False
        self._serial = serial
        self.value = pickle.loads(data)
        return True

    def __reduce_ex__(self, protocol: Any) -> Any:
        if multiprocessing.context.get_spawning_popen() is None:
            return Mailbox, (self.value,)
        return super().__reduce_ex__(protocol)
