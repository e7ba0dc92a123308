"""The passes over a range of a stream. Their progress is a `start` argument of `Reader`, usually a position."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, cast

from tfstream.adapters.ranges import Range
from tfstream.adapters.torch.passes import EpochPosition, LoopSetup, Order, Passes, WorkerCursor
from tfstream.adapters.torch.processes import Ranks, decided_by_rank_0, exit_with_trainer
from tfstream.adapters.torch.tensors import TensorBatch
from tfstream.client.arguments import listed
from tfstream.client.reader.reader import WorkerReader
from tfstream.client.selection.condition import Condition
from tfstream.errors import BadArgument

_AGREED = "agreed_annotations"  # in a range's arguments: for each source a count, or None if no condition has needed it


@dataclass
class _StreamCursor(WorkerCursor):
    """Its `last_item` is a pair: the positions before and after the last batch. The first may be None."""

    where: str | None = None  # when the loop began; a persistent worker's own dataset may have an older one

    def restarted(self, start: EpochPosition, turn: int | None = None) -> WorkerCursor:
        return replace(cast(_StreamCursor, super().restarted(start, turn)), where=self.where)

    def progress(self) -> Any:
        if self.last_item is None:
            return None
        before, after = self.last_item
        if self.ended:
            return after
        self.splits = self.splits or self.steps_from_item > 1
        return before if self.splits else after  # a wrapper may still hold a part of the last batch


class StreamPasses(Passes):
    _made_with: str | None = None  # the condition that the dataset was made with
    _readers: tuple[WorkerReader, ...] = ()  # of this process's running loops
    _counted: tuple[Range, int, int | None] | None = None  # the last range and epoch that were counted, and the count

    def __init__(self, ranks: Ranks, fixed_for: tuple[int, int], stream_range: Range) -> None:
        self.ranks = ranks
        self._fixed_for = fixed_for  # the rank and world size under which the range was fixed
        self._range = stream_range
        self._made_with = self.where
        self._collectives_at_loop_start = 0
        shuffle = stream_range.arguments["shuffle"]
        self._is_shuffled = shuffle is not None and shuffle is not False
        self.repeatable = stream_range.arguments["batch_size"] is not None

    @property
    def is_live(self) -> bool:
        return bool(self._range.arguments["follow"]) and None in listed(self._range.arguments["stop"])

    @property
    def where(self) -> str | None:
        return self._range.arguments.get("where")

    def change_where(self, where: str | None) -> None:
        """Holds for this process's running loops, and for all later ones. If it raises, nothing has changed."""
        if where == self.where:
            return
        if self._is_shuffled:
            raise BadArgument("a shuffled StreamDataset keeps its condition. For another one, make a new dataset")
        changed = self._range.changed(where=where)
        condition = Condition.parse(where)
        if condition and condition.uses_annotations and None in (changed.arguments.get(_AGREED) or [None]):
            whole = changed.changed(rank=0, world_size=1)
            agreed = decided_by_rank_0(
                lambda for_all: (whole if for_all else changed).bounds()[_AGREED], self._fixed_for, self.ranks.group
            )
            changed = changed.changed(**{_AGREED: agreed})
        with contextlib.ExitStack() as stack:  # between loops, a reader is made only to check the condition
            for reader in self._readers or [stack.enter_context(contextlib.closing(self._range.reader()))]:
                reader.plan.agreed_annotations = changed.arguments.get(_AGREED) or reader.plan.agreed_annotations
                reader.where = where
        self._range = changed

    def dump_settings(self) -> dict[str, Any]:
        if self.where == self._made_with:
            return {}
        agreed = self._range.arguments.get(_AGREED)
        return {"where": {"initial": self._made_with, "current": self.where, "annotations": agreed}}

    def load_settings(self, state: Mapping[str, Any]) -> None:
        saved = state.get("where")
        # If this dataset was made with another condition than the saved one was, the caller has chosen anew.
        if isinstance(saved, Mapping) and saved.get("initial") == self._made_with:
            self._range = self._range.changed(where=saved.get("current"), **{_AGREED: saved.get("annotations")})

    def count(self, epoch: int, setup: LoopSetup) -> int | None:
        """This rank's batches in a loop over `epoch`, if that is known."""
        rest = self._range_from(self.pending_progress(epoch), setup)
        if self.where is None and rest.arguments.get("window") is None:
            return rest.count(epoch)
        # This count scans the range, and training loops ask for it at every step.
        if self._counted is None or self._counted[:2] != (rest, epoch) or self._counted[2] is None:
            self._counted = rest, epoch, rest.count(epoch)
        return self._counted[2]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_readers": (), "_counted": None}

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
        self.skipped = 0
        if self._range.arguments["on_gap"] == "skip":  # retention may have taken some of what was counted
            self._counted = None
        return _StreamCursor(setup, EpochPosition(epoch, start), where=self.where)

    def read(self, cursor: WorkerCursor) -> Iterator[TensorBatch]:
        exit_with_trainer()
        setup = cursor.setup
        epoch, start = cursor.start
        cursor.splits = not setup.unwrapped and setup.batch_size > 1
        before = None
        if setup.in_workers:
            self._range = self._range.changed(where=cast(_StreamCursor, cursor).where)
        reader = self._range_from(start, setup).reader(epoch=epoch, worker=cursor.turn, workers=setup.workers)
        with contextlib.closing(reader):
            self._readers += (reader,)
            try:
                for batch in reader.polled():
                    if batch is not None:
                        cursor.last_item = before, batch.position
                        cursor.steps_from_item = 0
                        cursor.skipped = self.skipped = reader.skipped
                        before = batch.position
                        yield TensorBatch.of(batch)
                self.skipped = reader.skipped
            finally:
                self._readers = tuple(other for other in self._readers if other is not reader)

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
