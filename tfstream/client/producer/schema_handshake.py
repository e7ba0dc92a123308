"""Settles a producer's schema: the stream's, with what the user declared, or else what the first sample implies."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from tfstream import limits
from tfstream.client.transport.ingest_channel import IngestChannel
from tfstream.client.waiting import Wait
from tfstream.errors import RefusedError, SchemaError
from tfstream.schema.infer import infer
from tfstream.schema.packer import Packer, batch_length, too_large
from tfstream.schema.schema import Schema
from tfstream.schema.tree import is_branch, key_of, leaves


class SchemaHandshake:
    """Threads take turns at it, and the first sample that fits settles it. `hint` is as for `_agree`."""

    def __init__(
        self,
        declared: Schema,
        patience: float | None,
        connect: Callable[[], IngestChannel],
        hint: Callable[[], Schema | None],
    ) -> None:
        self.declared = declared
        self._patience = patience
        self._connect = connect
        self._hint = hint
        self._packer: Packer | None = None
        self._lock = threading.RLock()  # reentrant, so that a signal handler is refused and does not hang
        self._busy = False

    def settle(self, first: Any, *, batched: bool) -> Packer | None:
        with self._lock:
            if self._packer is None:
                with self._alone():
                    wait = Wait(self._patience)
                    self._packer = _agree(self._connect(), self.declared, first, batched, wait, self._hint)
            return self._packer

    def declare(self, lacking: Callable[[Schema], Schema]) -> Schema:
        """Adds what the known fields are `lacking`, unless the schema is settled. Returns all known fields."""
        with self._lock:
            if self._packer is not None:
                return self._packer.schema
            with self._alone():
                stored = self._connect().greet(None, Wait(self._patience)) or self._hint()
                own = self.declared
                known = own if stored is None else stored.extend(own)
                added = lacking(known).items()
                self.declared = Schema(own.items() + added, own.inferred, own.empty.items())
                return Schema(known.items() + added)

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        if self._busy:
            raise RefusedError("a signal handler cannot send while the producer's first `send` is under way")
        try:
            self._busy = True
            yield
        finally:
            self._busy = False


def _agree(
    channel: IngestChannel, declared: Schema, first: Any, batched: bool, wait: Wait, hint: Callable[[], Schema | None]
) -> Packer | None:
    """The packer for the agreed schema. The stream is created or extended only if `first` fits.

    `hint` may give a schema to start a new stream from. An empty batch agrees nothing, and gives None.
    """
    stored = channel.greet(None, wait)
    while True:
        if channel.outbox.finished:
            raise RefusedError(f"{channel.outbox.stream} is finished, and takes no more samples")
        base = stored or hint()
        if base is None and batched and _is_empty(first):
            return None
        proposal = infer(first, declared, batched=batched) if base is None else base.extend(declared)
        packer = Packer(proposal.declaring(declared.fields), limit=limits.SAMPLE_BYTES)
        largest = packer.rows(first).largest() if batched else len(packer.row(first))
        if largest > limits.SAMPLE_BYTES:
            raise too_large(largest, limits.SAMPLE_BYTES)
        if proposal is stored:
            return packer
        before = stored
        try:
            stored = channel.greet(proposal, wait)
        except SchemaError:
            # Another producer may have got in first, with a schema that this sample also fits.
            stored = channel.greet(None, wait)
            if stored == before:
                raise


def _is_empty(batch: Any) -> bool:
    return batch_length({key_of(path): leaf for path, leaf in leaves(batch) if not is_branch(leaf)}) == 0
