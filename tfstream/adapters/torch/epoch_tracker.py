"""Decides which epoch each loop reads, and makes and loads the state that resumes it.

Only the trainer's process moves to another epoch, and only because of batches that came out of its loader. Ranks
that take equally many batches therefore agree on the epoch without exchanging a message.
"""

from __future__ import annotations

import copy
import dataclasses
import weakref
from collections.abc import Mapping
from typing import Any

import torch

from tfstream.adapters.torch.frameworks import FrameworkContext
from tfstream.adapters.torch.loop_tracker import LoopTracker
from tfstream.adapters.torch.passes import EpochPosition, LoopSetup, Passes
from tfstream.adapters.torch.processes import Shared
from tfstream.client.arguments import integer
from tfstream.errors import BadArgument

STATE_KEY = "tfstream"
"""The key in a dataset's state that holds the version of its format."""

_VERSION = 1

# For each Lightning trainer, the live datasets of its last two epochs, by epoch and `Passes.live_key`.
_live: weakref.WeakKeyDictionary[Any, dict[tuple[int, str], EpochTracker]] = weakref.WeakKeyDictionary()


class EpochTracker:
    """The epoch of one dataset. The next loop follows the latest of `choose`, `load` and the last loop."""

    def __init__(self, passes: Passes, epoch: int | None = None) -> None:
        self.passes = passes
        self.loop: LoopTracker | None = None  # the last loop, unless `choose` or `load` came after it
        self.last_setup: LoopSetup | None = None
        self.batches_to_skip = 0  # by the next loader, to resume a state that holds only a number of batches
        self._epoch = epoch  # of the last loop, or as chosen or loaded since; None until it is first needed
        self._chosen: int | None = None  # the last number given to `choose`
        self._shared_chosen = Shared([-1])  # the same, for persistent workers that have no channel
        self._just_chosen = False  # `choose` was called after the last loop began
        self._loaded: tuple[EpochPosition, bool] | None = None  # as `delivered` gives it, until the next loop
        self._skipped_epoch: int | None = None  # the pass whose trained batches a loaded state already skips
        self._lightning_offset: int | None = None  # this dataset's epoch minus Lightning's

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts at the next loop, and is independent even if it is shallow."""
        epoch = self._epoch if self.loop is None else self._next_epoch()
        return {**vars(self), "passes": copy.copy(self.passes), "loop": None, "_epoch": epoch}

    def epoch(self) -> int:
        """The epoch of the running loop, or else of the next."""
        loop = self.loop
        if loop is not None and not loop.closed and (loop.lookahead or not loop.exhausted) and not self._just_chosen:
            return loop.latest.epoch
        return self._next_epoch()

    def workers_are_reading(self) -> bool:
        """Whether the running loop has loader workers, and more batches to come from them."""
        loop = self.loop
        if loop is None or not loop.setup.in_workers or loop.closed:
            return False
        position, finished = loop.delivered()
        return not finished and not (loop.has_items and loop.exact and self.passes.is_over(position, loop.setup))

    def choose(self, epoch: int) -> None:
        if self._loaded is not None and epoch != self._loaded[0].epoch:
            self.batches_to_skip = 0
        self._shared_chosen.values[0] = self._chosen = self._epoch = epoch
        self._just_chosen = True
        self.loop = None

    def adopt_trainers_choice(self) -> None:
        """In a worker that has no channel: follows a call of `choose` in the trainer's process."""
        chosen = self._shared_chosen.values[0]
        if chosen >= 0 and chosen != self._chosen:
            self._chosen = self._epoch = chosen
            self.loop = None

    # Loops

    def complete_setup(self, setup: LoopSetup, frameworks: FrameworkContext) -> LoopSetup:
        """Adds the ranks, and what the frameworks are doing, to what a loader knows."""
        accelerate_ranks = frameworks.accelerate_ranks(self.passes.dataset, setup.unwrapped)
        rank, world_size = accelerate_ranks or self.passes.ranks.now()
        return dataclasses.replace(
            setup,
            rank=rank,
            world_size=world_size,
            trains=torch.is_grad_enabled(),
            lightning=frameworks.trainer is not None,
            accelerate=accelerate_ranks is not None,
            dispatched=frameworks.dispatches_to_ranks,
        )

    def begin_loop(self, setup: LoopSetup, frameworks: FrameworkContext) -> LoopTracker:
        setup = self.complete_setup(setup, frameworks)
        self.passes.check_ranks(setup)
        epoch = self._next_epoch()
        if frameworks.training_epoch is not None:
            self._continue_replaced_dataset(frameworks.trainer, frameworks.training_epoch)
            epoch = self._epoch_under_lightning(epoch, frameworks.training_epoch)
        if getattr(frameworks.prepared, "skip_batches", 0):
            self._check_skip_first_batches(frameworks.prepared, epoch, setup)
        plan = self.passes.plan(epoch, setup, self._chosen)
        self.loop = LoopTracker(plan, frameworks, self._loaded is not None and self._loaded[1])
        self.last_setup = setup
        self._epoch = epoch
        self._just_chosen = False
        self._loaded = None
        return self.loop

    def receive(self, loop: LoopTracker, position: EpochPosition) -> None:
        """Records that a batch has come out of the loader. `position` is that of the batch's worker."""
        epoch, progress = position
        if epoch == loop.latest.epoch:
            progress = self.passes.merge_progress(loop.latest.progress, progress)
        elif loop.batches and loop.setup.workers > 1:  # a wrapper repeats the dataset, and the workers drift apart
            loop.exact = False
        loop.add(EpochPosition(epoch, progress))
        if self.loop is not loop:
            self.loop = loop
            if epoch == self._epoch:  # `set_epoch` came after `iter`, and named the pass that is being read
                self._just_chosen = False

    def delivered(self, before_lookahead: bool = False) -> tuple[EpochPosition, bool]:
        """As `LoopTracker.delivered`, and between loops too."""
        if self.loop is not None:
            return self.loop.delivered(before_lookahead)
        if self._loaded is not None and not self._just_chosen:
            return self._loaded
        epoch = self._next_epoch()
        return EpochPosition(epoch, self.passes.pending_progress(epoch)), False

    def _next_epoch(self) -> int:
        loop = self.loop
        if loop is None or self._just_chosen:
            if self._epoch is None:
                self._epoch = self.passes.first_epoch()
            return self._epoch
        position, finished = loop.delivered()
        if finished or loop.exhausted:
            return position.epoch + 1
        # A loop may stop at the last batch, without asking for another.
        return position.epoch + (loop.has_items and loop.exact and self.passes.is_over(position, loop.setup))

    # States

    def dump(self, position: EpochPosition, finished: bool) -> dict[str, Any]:
        return {
            STATE_KEY: _VERSION,
            "epoch": position.epoch,
            "finished": bool(finished),
            "progress": None if position.progress is None else self.passes.dump_progress(position.progress),
            "lead": self._lightning_offset,
            **self.passes.dump_settings(),
        }

    def dump_loop_start(self) -> dict[str, Any]:
        """The state at the start of the running loop, or at the end of a finished loop."""
        position, finished = self.delivered()
        return self.dump(position if finished or self.loop is None else self.loop.plan.start, finished)

    def parse(self, state: Mapping[str, Any]) -> tuple[EpochPosition, bool, int | None]:
        """The position, whether its pass is finished, and the offset from Lightning's epoch."""
        try:
            if state[STATE_KEY] != _VERSION:
                raise ValueError(f"its version is {state[STATE_KEY]!r:.20}, and this tfstream reads {_VERSION}")
            epoch = integer("epoch", state["epoch"])
            progress = None if state["progress"] is None else self.passes.parse_progress(state["progress"])
            offset = None if state["lead"] is None else int(state["lead"])
            return EpochPosition(epoch, progress), bool(state["finished"]), offset
        except (LookupError, TypeError, ValueError) as error:
            raise BadArgument(
                f"this is not the state_dict() of this {type(self.passes.dataset).__name__}: {error}"
            ) from None

    def load(self, state: Mapping[str, Any], *, of_loop_start: bool = False) -> None:
        """`of_loop_start` says that the trained batches come after the state, and that the caller skips them."""
        position, finished, offset = self.parse(state)
        self.passes.load_settings(state)
        self.passes.resume_at(position)
        self.loop = None
        self.batches_to_skip = 0
        self._epoch = position.epoch + finished
        self._just_chosen = False
        self._loaded = position, finished
        self._skipped_epoch = None if finished or of_loop_start else position.epoch
        self._lightning_offset = offset

    # Accelerate and Lightning

    def _check_skip_first_batches(self, prepared: Any, epoch: int, setup: LoopSetup) -> None:
        """Accelerate's `skip_first_batches` counts from the start of a pass, and does not say of which pass."""
        if epoch == self._skipped_epoch:
            prepared.skip_batches = 0
            self._skipped_epoch = None
            return
        order = self.passes.order(setup)
        knows_epoch = epoch > 0 or self._chosen is not None
        if order == "random" or (order == "by epoch" and not knows_epoch):
            name = type(self.passes.dataset).__name__
            raise BadArgument(
                f"skip_first_batches would skip other samples than were trained on, because this {name} "
                "is shuffled and does not know the order of the interrupted pass. Call dataset.set_epoch(epoch) first"
                f"{', and give the dataset a seed' if order == 'random' else ''}. Or call "
                "accelerator.register_for_checkpointing(dataset) before saving and loading, which needs no skipping"
            )

    def _epoch_under_lightning(self, own_epoch: int, lightning_epoch: int) -> int:
        """Follows Lightning's epoch, which also advances when an epoch is cut short, and is in all its checkpoints."""
        last_loop = self.loop if self.loop is not None and self.loop.under_lightning else None
        keeps_own_epoch = self._just_chosen or (self._loaded is not None and not self._loaded[1])
        if last_loop is not None and last_loop.miscounted_by_lightning() and not self._just_chosen:
            self.passes.resume_at(last_loop.latest)
            keeps_own_epoch = True
        if keeps_own_epoch:
            self._lightning_offset = own_epoch - lightning_epoch
        elif self._lightning_offset is None:
            self._lightning_offset = max(own_epoch - lightning_epoch, 0)
        epoch = max(own_epoch, lightning_epoch + self._lightning_offset)
        if self.passes.is_live and last_loop is not None and last_loop.latest.epoch < epoch:
            self.passes.resume_at(last_loop.delivered()[0])
        return epoch

    def _continue_replaced_dataset(self, trainer: Any, epoch: int) -> None:
        """If Lightning makes a new dataset for each epoch, a live one starts where the last epoch's stopped."""
        key = self.passes.live_key
        if not self.passes.is_live or key is None:
            return
        recent = {entry: tracker for entry, tracker in _live.get(trainer, {}).items() if entry[0] >= epoch - 1}
        replaced = recent.get((epoch - 1, key))
        if replaced is not None and replaced is not self and self.last_setup is None and self._loaded is None:
            self.passes.resume_at(replaced.delivered()[0])
        _live[trainer] = {**recent, (epoch, key): self}
