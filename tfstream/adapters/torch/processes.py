"""What the copies of one dataset, in ranks and in loader workers, have to know of each other."""

from __future__ import annotations

import multiprocessing.context
import os
import threading
import time
from collections.abc import Callable, Sequence
from multiprocessing.sharedctypes import RawArray
from typing import Any, TypeVar

import torch.distributed as dist
from torch.utils.data import get_worker_info

from tfstream.client.arguments import rank_of
from tfstream.client.waiting import log
from tfstream.errors import BadArgument

T = TypeVar("T")

_WATCH_SECONDS = 0.5
_QUIET_SECONDS = 10.0  # that a rank waits for the others before it says so
_WAITING = (
    "tfstream: rank %d is waiting for the other ranks to make this StreamDataset too, or for rank 0 to find its range. "
    "All ranks must make it together: not inside main_process_first(), and not on one rank only. "
    "For one rank alone, give it world_size=1"
)
_watched: set[int] = set()  # process ids, because a fork copies this set and not the thread


class Ranks:
    """The rank and the world size that were given, or else those of `torch.distributed`."""

    _group: Any = None  # the default group; a copy in another process has no other

    def __init__(self, rank: int | None, world_size: int | None, group: Any = None) -> None:
        self._group = group
        self._given = world_size is not None
        if rank is not None and world_size is None:
            raise BadArgument("rank needs a world_size. Leave out both to take them from torch.distributed")
        if rank is None and world_size not in (None, 1):
            found = _found(group)
            if found is None or found[1] != world_size:
                raise BadArgument(f"world_size={world_size!r:.80} needs a rank")
            rank = found[0]
        self._pair = rank_of(rank or 0, 1 if world_size is None else world_size)
        if group is not None and not self._given:
            self._given, self._pair = True, _found(group) or self._pair

    def now(self) -> tuple[int, int]:
        if not self._given:
            self._pair = _found(None) or self._pair
        return self._pair

    def collectives(self) -> int:
        """How many collective calls, such as DDP's all-reduce, this rank has made with the others. 0 if unknown."""
        if not in_process_group():
            return 0
        group = dist.group.WORLD if self._group is None else self._group
        try:
            return int(group._get_sequence_number_for_group())  # type: ignore[union-attr]
        except (AttributeError, RuntimeError):  # PyTorch has no public count, and not every backend has this one
            return 0

    def __getstate__(self) -> dict[str, Any]:
        self.now()  # a spawned worker has no process group to ask
        return {**vars(self), "_group": None}


def in_process_group() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _found(group: Any) -> tuple[int, int] | None:
    if not (dist.is_available() and dist.is_initialized()):
        return None
    return dist.get_rank(group), dist.get_world_size(group)


def agreed(decide: Callable[[bool], T], ranks: tuple[int, int], group: Any) -> T:
    """What rank 0 decides, or its error, on every rank of the group; `decide` is told whether it speaks for all."""
    if ranks[1] == 1 or ranks != _found(group):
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
    info = get_worker_info()
    return (0, 1) if info is None else (info.id, info.num_workers)


def end_with_trainer() -> None:
    """In a loader worker, ends the process once its trainer is gone.

    A worker itself looks for its trainer only between batches, and the next one may never come.
    """
    trainer, parent = multiprocessing.parent_process(), os.getppid()
    if get_worker_info() is None or trainer is None or os.getpid() in _watched:
        return
    _watched.add(os.getpid())

    def watch() -> None:
        # Forked siblings keep `is_alive` true, and a fork server outlives the trainer as the parent.
        while os.getppid() == parent and trainer.is_alive():
            time.sleep(_WATCH_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, name="tfstream-trainer", daemon=True).start()


class Shared:
    """Integers that a process shares with its loader workers, persistent ones too. Any other copy has its own."""

    def __init__(self, values: Sequence[int]) -> None:
        self.values: Any = RawArray("q", list(values))

    def __reduce_ex__(self, protocol: Any) -> Any:
        if multiprocessing.context.get_spawning_popen() is None:
            return Shared, (self.values[:],)
        return super().__reduce_ex__(protocol)
