"""The passes over a range of a stream. Their progress is a `start` argument of `Reader`, usually a position."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any

from tfstream.adapters.ranges import Range
from tfstream.adapters.torch.passes import EpochPosition, LoopSetup, Order, Passes, WorkerCursor
from tfstream.adapters.torch.processes import Ranks, decided_by_rank_0, exit_with_trainer
from tfstream.adapters.torch.tensors import TensorBatch
from tfstream.client.arguments import listed
from tfstream.errors import BadArgument


class _StreamCursor(WorkerCursor):
    """Its `last_item` is a pair: the positions before and after the last batch. The first may be None."""

    def progress(self) -> Any:
        if self.last_item is None:
            return None
        before, after = self.last_item
        if self.ended:
            return after
        self.splits = self.splits or self.steps_from_item > 1
        return before if self.splits else after  # a wrapper may still hold a part of the last batch


class StreamPasses(Passes):
    def __init__(self, ranks: Ranks, fixed_for: tuple[int, int], stream_range: Range) -> None:
        self.ranks = ranks
        self._fixed_for = fixed_for  # the rank and world size under which the range was fixed
        self._range = stream_range
        self._collectives_at_loop_start = 0
        shuffle = stream_range.arguments["shuffle"]
        self._is_shuffled = shuffle is not None and shuffle is not False
        self.repeatable = stream_range.arguments["batch_size"] is not None

    @property
    def is_live(self) -> bool:
        return bool(self._range.arguments["follow"]) and None in listed(self._range.arguments["stop"])

    def count(self, epoch: int, setup: LoopSetup) -> int | None:
        """This rank's batches in a loop over `epoch`, if that is known."""
        return self._range_from(self.pending_progress(epoch), setup).count(epoch)

    def commit(self, position: Mapping[str, Any], setup: LoopSetup, all_ranks: bool | None) -> None:
        if all_ranks is None:
            all_ranks = setup.trains and self.ranks.collectives() > self._collectives_at_loop_start
        self._range_from(self._range.arguments["start"], setup).commit(position, all_ranks=all_ranks)

    def first_epoch(self) -> int:
        return self._range.epoch()

    def resume_at(self, position: EpochPosition) -> None:
        if position.progress is None:
            return
        began = self._range.changed(start=position.progress).bounds()["began"]  # refuses another stream or seed
        self._range = self._range.changed(began=began)
        if self._is_shuffled:  # a shuffled position also fixes the range, which must hold for this pass only
            super().resume_at(position)
        else:
            self._range = self._range.changed(start=position.progress)

    def pending_progress(self, epoch: int) -> Any:
        resumed = super().pending_progress(epoch)
        return self._range.arguments["start"] if resumed is None else resumed

    def check_ranks(self, setup: LoopSetup) -> None:
        ranks = setup.rank, setup.world_size
        if ranks == self._fixed_for or setup.world_size == 1:
            return
        if not setup.accelerate and not setup.lightning:
            raise BadArgument(
                "this StreamDataset was made before init_process_group, so every rank would read all of the stream. "
                "Make it afterwards, or give it world_size=1 if that is what you want"
            )
        # The framework made the ranks after the dataset. It calls this on all of them, so they can still agree.
        whole = self._range.changed(rank=0, world_size=1)
        bounds = decided_by_rank_0(lambda for_all: whole.bounds() if for_all else {}, ranks, None)
        self._range = self._range.changed(**bounds)
        self._fixed_for = ranks

    def order(self, setup: LoopSetup) -> Order:
        return "by epoch" if self._is_shuffled else "fixed"

    def plan(self, epoch: int, setup: LoopSetup, chosen_epoch: int | None) -> WorkerCursor:
        self._collectives_at_loop_start = self.ranks.collectives()
        start = self._range_from(self.pending_progress(epoch), setup).start_of(epoch)
        return _StreamCursor(setup, EpochPosition(epoch, start))

    def read(self, cursor: WorkerCursor) -> Iterator[TensorBatch]:
        exit_with_trainer()
        setup = cursor.setup
        epoch, start = cursor.start
        cursor.splits = not setup.unwrapped and setup.batch_size > 1
        before = None
        for batch in self._range_from(start, setup).batches(epoch, cursor.turn, setup.workers):
            if batch is not None:
                cursor.last_item = before, batch.position
                cursor.steps_from_item = 0
                before = batch.position
                yield TensorBatch.of(batch)

    def following_progress(self, progress: Any) -> Any:
        return self._range.arguments["start"] if self._is_shuffled else progress

    def is_over(self, position: EpochPosition, setup: LoopSetup) -> bool:
        if self.is_live:
            return False
        rest = self._range_from(position.progress, setup).changed(batch_size=self._range.arguments["batch_size"] or 1)
        return rest.count(position.epoch) == 0

    def dump_progress(self, progress: Any) -> Any:
        # A start time that no sample has reached is still a datetime, which `torch.load` refuses. It equals the
        # dataset's own `start`, so it need not be saved.
        return None if any(isinstance(start, datetime) for start in listed(progress)) else {"start": progress}

    def parse_progress(self, saved: Any) -> Any:
        return saved["start"]

    def _range_from(self, start: Any, setup: LoopSetup) -> Range:
        return self._range.changed(start=start, rank=setup.rank, world_size=setup.world_size)
