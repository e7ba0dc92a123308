"""Finds, from the journals' steps alone, how far back the video frames from some offset on have their keyframes."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tfstream.schema.batch import Array

HORIZON = 1 << 17
"""How many offsets a search looks at."""
_SILENT = 1 << 14  # an episode with no step in so many offsets keeps no keyframe


def oldest_keyframe(steps_from: Callable[[int], tuple[Array, Array]], first: int, offset: int, chain: int) -> int:
    """No frame from `offset` on has its keyframe before the result, unless its episode has long been silent.

    `steps_from(start)` gives the offsets that exist from `start` up to `offset`, and their steps. The stream begins at
    `first`, and a chain has up to `chain` frames.
    """
    reach = _SILENT
    while True:
        start = max(first, offset - reach)
        offsets, steps = steps_from(start)
        order = np.argsort(steps["episode_id"], kind="stable")
        _, heads, sizes = np.unique(steps["episode_id"][order], return_index=True, return_counts=True)
        tails = heads + sizes - 1
        is_open = ~steps["is_last"][order[tails]] & (offsets[order[tails]] >= offset - _SILENT)
        needs = np.clip(steps["step"][order[tails]], 0, chain - 2) + 1
        if not (is_open & (sizes < needs)).any() or start == first or reach >= HORIZON:
            return int(offsets[order[np.maximum(heads, tails + 1 - needs)[is_open]]].min(initial=offset))
        reach *= 2
