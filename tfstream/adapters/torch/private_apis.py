"""Every private name of PyTorch, torchdata and Lightning that the adapter needs. Check these first after an upgrade."""

from __future__ import annotations

from typing import Any

# `default_collate` documents this table as the way to handle a new type, but no public module exports it.
from torch.utils.data._utils.collate import default_collate_fn_map as default_collate_fn_map

# Keys in the state of torchdata's loader, which has no methods to read a saved state or to mark it as finished.
TORCHDATA_FINISHED = "_iterator_finished"
TORCHDATA_BATCHES = "_num_yielded"

# While Lightning calls a `*_dataloader` hook, it keeps `DataLoader.__init__` under this name, and restores it later.
LIGHTNING_SAVED_INIT = "__old__init__"


def collective_count(group: Any) -> int:
    """How many collective calls this rank has made in a process group, or 0 if the backend does not count them.

    PyTorch has no public count. `StreamDataset.commit` needs it to tell whether the ranks train in lockstep.
    """
    try:
        return int(group._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):
        return 0


def lightning_loader_state(fit_loop: Any, loader: Any) -> Any:
    """The state of `loader` in the checkpoint that Lightning is resuming, or None.

    Lightning drops these states if the checkpoint is from the end of an epoch, and offers no public way to them.
    A live stream needs its state then too, because its next epoch continues where the last one stopped.
    """
    states = getattr(fit_loop, "_combined_loader_states_to_load", None)
    if not states or not getattr(fit_loop, "is_resuming", False):
        return None
    stateful = [other for other in fit_loop._combined_loader.flattened if hasattr(other, "load_state_dict")]
    return next((state for other, state in zip(stateful, states, strict=False) if other is loader), None)
