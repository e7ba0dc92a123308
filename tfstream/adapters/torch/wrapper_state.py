"""The state of a loader over a user's own dataset, which wraps or subclasses ours.

A wrapper's items need not match those that it takes from our dataset. So unless it passes our state on, it is
resumed by reading its loop again from the start, and dropping the batches that were trained on.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tfstream.adapters.torch.epoch_dataset import epoch_datasets_in
from tfstream.adapters.torch.epoch_tracker import EpochTracker
from tfstream.client.waiting import log

STARTS_KEY = "tfstream_starts"


def has_state(wrapper: Any) -> bool:
    return hasattr(wrapper, "state_dict") and hasattr(wrapper, "load_state_dict")


def start_states(wrapper: Any) -> list[dict[str, Any]]:
    """For each of our datasets, the state at the start of the running loop, or at the end of a finished loop."""
    states = []
    for tracker in _trackers(wrapper):
        position, finished = tracker.delivered()
        if tracker.loop is not None and not finished:
            position = tracker.loop.plan.start
        states.append(tracker.dump(position, finished))
    return states


def load_start_states(wrapper: Any, states: list[dict[str, Any]]) -> None:
    for tracker, state in zip(_trackers(wrapper), states, strict=True):
        tracker.load(state, of_loop_start=True)


def is_finished(states: list[dict[str, Any]]) -> bool:
    return any(state["finished"] for state in states)


def state_dict(wrapper: Any) -> dict[str, Any]:
    """The state of PyTorch's own DataLoader over `wrapper`."""
    trackers = _trackers(wrapper)
    if has_state(wrapper) and all(tracker.loop is None or tracker.loop.exact for tracker in trackers):
        return {"dataset": wrapper.state_dict()}
    if not all(tracker.passes.repeatable for tracker in trackers):
        return {STARTS_KEY: [tracker.dump(*tracker.delivered()) for tracker in trackers], "batches": 0}
    states = start_states(wrapper)
    loop = trackers[0].loop
    batches = trackers[0].batches_to_skip if loop is None else max(loop.loader_batches - loop.lookahead, 0)
    return {STARTS_KEY: states, "batches": 0 if is_finished(states) else batches}


def load_state_dict(wrapper: Any, state: Mapping[str, Any]) -> None:
    if STARTS_KEY not in state:
        wrapper.load_state_dict(state["dataset"])
        return
    load_start_states(wrapper, state[STARTS_KEY])
    _trackers(wrapper)[0].batches_to_skip = state["batches"]
    if state["batches"]:
        log.warning(
            "tfstream: resuming %s by reading %d batches again. That is exact only if they are the same as before, "
            "from as many ranks and workers. To spare it, have your dataset pass on state_dict and load_state_dict",
            *(type(wrapper).__name__, state["batches"]),
        )


def _trackers(wrapper: Any) -> list[EpochTracker]:
    return [dataset.epoch_tracker for dataset in epoch_datasets_in(wrapper)]
