"""What each producer has stored: the table that makes resends harmless."""

from __future__ import annotations

from collections.abc import Mapping

from tfstream import limits
from tfstream.errors import CorruptionError, RefusedError, StorageError
from tfstream.store.format import journal_pb2 as pb

ProducerKey = tuple[bytes, bool]
"""A producer's id, and whether it is a forwarder."""


class ProducerTable:
    """The table of one journal: its header's, and then what its commits add."""

    def __init__(self, header: pb.Header) -> None:
        self._keys: list[ProducerKey] = [(p.id, p.forwarder) for p in header.producers]
        self._places = {key: place for place, key in enumerate(self._keys)}
        self._numbers = {(p.id, p.forwarder): (p.number, p.end) for p in header.producers}
        self.marks = {(p.id, p.forwarder): p.mark for p in header.producers if p.mark}
        self._forgotten = [header.forgotten_before, header.forgotten_forwarders_before]

    def __len__(self) -> int:
        return len(self._keys)

    def end(self, key: ProducerKey) -> int:
        """Where the last commit with a sample of this producer ended. 0 if the table does not have it."""
        return self._numbers.get(key, (0, 0))[1]

    def note(self, commit: pb.Commit, numbers: Mapping[ProducerKey, int], marks: Mapping[ProducerKey, bytes]) -> None:
        """Writes these producers' next numbers and marks into a commit. The table changes only with `apply`."""
        places = []
        for key in numbers:
            if key not in self._places:
                places.append(len(self._keys) + len(commit.joined))
                commit.joined.add(id=key[0], forwarder=key[1])
            else:
                places.append(self._places[key])
        commit.producers.extend(places)
        commit.numbers.extend(numbers.values())
        if marks:
            commit.marks.extend(marks.get(key, b"") for key in numbers)

    def apply(self, commit: pb.Commit, end: int) -> None:
        for joined in commit.joined:
            self._places[joined.id, joined.forwarder] = len(self._keys)
            self._keys.append((joined.id, joined.forwarder))
        try:
            for place, number in zip(commit.producers, commit.numbers, strict=True):
                self._numbers[self._keys[place]] = number, end
            marks = zip(commit.producers, commit.marks, strict=bool(commit.marks))
            self.marks.update((self._keys[place], mark) for place, mark in marks if mark)
        except (IndexError, ValueError):
            raise CorruptionError("a commit names a producer that the journal does not have") from None

    def carry(self, header: pb.Header) -> None:
        """Writes the table into the next header. Over the cap, the producers that have been idle longest are dropped.

        Forwarders have a cap of their own, so that neither kind can push the other out.
        """
        forgotten = list(self._forgotten)
        kept = [0, 0]  # like `forgotten`: for producers, and for forwarders
        for (name, forwarder), (number, end) in sorted(self._numbers.items(), key=lambda item: -item[1][1]):
            if kept[forwarder] < limits.REMEMBERED_PRODUCERS:
                kept[forwarder] += 1
                mark = self.marks.get((name, forwarder))
                header.producers.add(id=name, number=number, end=end, forwarder=forwarder, mark=mark)
            else:
                forgotten[forwarder] = max(forgotten[forwarder], end)
        header.forgotten_before, header.forgotten_forwarders_before = forgotten

    def number(self, key: ProducerKey, *, confirmed: int, sent: int, seen: int) -> int:
        """The number of the producer's next sample.

        The producer says that it has had `confirmed` samples confirmed, has `sent` up to that number, and has
        `seen` the stream end at that offset. So any unconfirmed sample that was stored lies at or past `seen`.
        """
        if key in self._numbers:
            return self._numbers[key][0]
        forgotten_before = self._forgotten[key[1]]
        if sent > confirmed and forgotten_before > seen:
            raise RefusedError(
                f"more than {limits.REMEMBERED_PRODUCERS} other producers have written since this one was last in "
                "touch, so the stream cannot tell which of its unconfirmed samples it has. Start a new producer"
            )
        if confirmed and not forgotten_before:
            raise behind(f"has none of the {confirmed} samples that it confirmed to this producer")
        return confirmed


def behind(what: str) -> StorageError:
    return StorageError(f"the stream {what}. Was its root emptied, or restored from a backup?")
