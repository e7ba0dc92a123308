"""The state of a loader whose dataset is a user's own, and wraps or subclasses ours.

What such a dataset yields need not match what it takes from ours. Unless it passes our state on, it is resumed
by reading its loop again from the start, and dropping the batches that were trained on.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tfstream.adapters.torch.epochs import EpochDataset
from tfstream.adapters.torch.frameworks import datasets_in
from tfstream.client.waiting import log

STARTS_KEY = "tfstream_starts"


def epoch_datasets(wrapper: Any) -> list[EpochDataset[Any]]:
    return [dataset for dataset in datasets_in(wrapper) if isinstance(dataset, EpochDataset)]


def has_state(wrapper: Any) -> bool:
    return hasattr(wrapper, "state_dict") and hasattr(wrapper, "load_state_dict")


def start_states(wrapper: Any) -> list[dict[str, Any]]:
    """For each of our datasets, the state at the start of the running loop, or at the end of a finished one."""
    states = []
    for dataset in epoch_datasets(wrapper):
        place, finished = dataset._reached()
        if dataset._loop is not None and not finished:
            place = dataset._loop.start
        states.append(dataset._state_at(place, finished))
    return states


def is_finished(states: list[dict[str, Any]]) -> bool:
    return any(state["finished"] for state in states)


def load_start_states(wrapper: Any, states: list[dict[str, Any]]) -> None:
    for dataset, state in zip(epoch_datasets(wrapper), states, strict=True):
        dataset.load_state_dict(state)
        dataset._resumed_epoch = None  # it is not this state that passes over the batches


def state_dict(wrapper: Any) -> dict[str, Any]:
    """The state of a plain DataLoader over `wrapper`."""
    datasets = epoch_datasets(wrapper)
    if has_state(wrapper) and all(one._loop is None or one._loop.exact for one in datasets):
        return {"dataset": wrapper.state_dict()}
    if not all(one._repeats_its_batches() for one in datasets):
        return {STARTS_KEY: [one._state_at(*one._reached()) for one in datasets], "batches": 0}
    states = start_states(wrapper)
    loop = datasets[0]._loop
    batches = datasets[0]._batches_to_skip if loop is None else max(loop.taken - loop.lookahead, 0)
    return {STARTS_KEY: states, "batches": 0 if is_finished(states) else batches}


def load_state_dict(wrapper: Any, state: Mapping[str, Any]) -> None:
    if STARTS_KEY not in state:
        wrapper.load_state_dict(state["dataset"])
        return
    load_start_states(wrapper, state[STARTS_KEY])
    epoch_datasets(wrapper)[0]._batches_to_skip = state["batches"]
    if state["batches"]:
        log.warning(
            "tfstream: resuming %s by reading %d batches again. That is exact only if they are the same as before, "
            "from as many ranks and workers. To spare it, have your dataset pass on state_dict and load_state_dict",
            *(type(wrapper).__name__, state["batches"]),
        )
