"""Named readers whose ranks commit one by one. The position of such a name is that of its slowest rank.

Each rank has an entry of its own, so that commits need no lock and work in an object store too:

    NAME            where the present run of the ranks began, with "run": {"number", "ranks", "workers", "layout"}
    NAME..rank-R    the last commit of rank R, with "run": {"number", ...}; or {} if it has only read under the name
    NAME..rank-R-W  the same for its loader worker W > 0, where each worker has a position of its own

A rank's entry counts only if its number is that of the run. Until it does, the rank is where the run began.
A commit for all ranks replaces NAME with a position that has no "run", and so ends the run in one write.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Collection, Mapping
from typing import Any

from tfstream import limits

Entry = tuple[int, Any]  # the lowest offset that is still needed, and the position
Entries = Mapping[str, Entry]

_RANK_NAME = re.compile(r".+\.\.rank-[0-9]+(-[0-9]+)?")
_LONGEST_STEM = 100  # leaves room for the rank in a valid name


def rank_name(name: str, rank: int, worker: int = 0) -> str:
    if len(name) > _LONGEST_STEM:
        name = f"{name[:60]}-{hashlib.sha256(name.encode()).hexdigest()[:32]}"
    return f"{name}..rank-{rank}-{worker}" if worker else f"{name}..rank-{rank}"


def is_rank_name(name: str) -> bool:
    return _RANK_NAME.fullmatch(name) is not None


def run_of(entry: Entry | None) -> dict[str, Any]:
    """What an entry says about its run. Empty if it says nothing sound: any client may have written it."""
    run = entry[1].get("run") if entry is not None and isinstance(entry[1], dict) else None
    if not isinstance(run, dict) or "number" not in run or not isinstance(run.get("layout", []), list):
        return {}
    counts = [run["number"], run.get("ranks", 1), run.get("workers", 1), run.get("commits", 0), *progress(entry)]
    if not all(isinstance(count, int) and count >= 0 for count in counts):
        return {}
    return run if 0 < counts[1] * counts[2] <= limits.RANK_ENTRIES else {}


def commits(entries: Entries, name: str) -> dict[tuple[int, int], Entry | None]:
    """For each rank and worker of the name's present run, its commit in that run."""
    run = run_of(entries.get(name))
    found: dict[tuple[int, int], Entry | None] = {}
    for rank in range(run.get("ranks", 0)):
        for worker in range(run.get("workers", 1)):
            entry = entries.get(rank_name(name, rank, worker))
            found[rank, worker] = entry if run_of(entry).get("number") == run["number"] else None
    return found


def slowest(entries: Entries, name: str, ranks: Collection[int] | None = None) -> Entry:
    """The entry from which these ranks, or all, can go on without skipping a sample. It keeps the name's "run"."""
    began = entries[name]
    parts = [entry or began for (rank, _), entry in commits(entries, name).items() if ranks is None or rank in ranks]
    if not parts:
        return began
    return min(offset for offset, _ in parts), {**min(parts, key=progress)[1], "run": began[1]["run"]}


def named_readers(entries: Entries) -> dict[str, Entry]:
    """The entry of each name's slowest rank, without the ranks' own entries."""
    return {name: slowest(entries, name) for name in entries if not is_rank_name(name)}


def progress(entry: Any) -> tuple[Any, ...]:
    """Orders the entries of one run."""
    offset, position = entry
    # A reader of windows needs offsets before the one that it has reached, so its entry says how far it is.
    return position.get("epoch", 0), position.get("done", 0), position.get("reached", offset), position.get("given", 0)
