"""Settles a producer's schema: the stream's fields, the declared ones, and for a new stream the first sample's.

A stream is created or extended only for a sample that fits, so a refused sample leaves no trace.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from tfstream.client.producer.size_check import check_sizes
from tfstream.client.producer.video import VideoPacker
from tfstream.client.waiting import Wait
from tfstream.errors import RefusedError, SchemaError
from tfstream.schema.encoding_table import video_keys
from tfstream.schema.infer import infer
from tfstream.schema.packer import Packer, batch_length
from tfstream.schema.rows import Buffer, Rows
from tfstream.schema.schema import Schema
from tfstream.schema.tree import is_branch, key_of, leaves
from tfstream.store.policy import TREE_FIELD, holds_weights

if TYPE_CHECKING:
    from tfstream.client.producer.sender import Sender

_T = TypeVar("_T")


class SchemaHandshake:
    """Callers' threads take turns under `_lock`, which is taken before `Sender.lock` and held while waiting."""

    def __init__(self, sender: Sender, declared: Schema) -> None:
        self._sender = sender
        self.declared = declared
        self._lock = threading.RLock()  # reentrant, so that a signal handler is refused and does not hang
        self._busy = False

    def first_row(self, sample: Any) -> Buffer | None:
        rows = self.settle(sample, batched=False)
        return None if rows is None else rows.data

    def settle(self, first: Any, *, batched: bool) -> Rows | None:
        """`first` as rows of the agreed schema, or None if that has video, or for an empty batch for a new stream."""
        self._sender.require_open()
        with self._lock:
            return self._not_reentered(lambda: self._settle(first, batched))

    def declare(self, lacking: Callable[[Schema], Schema]) -> Schema:
        """Declares the fields that `lacking(known)` returns, unless the schema is settled. Returns all known fields."""
        self._sender.require_open()
        with self._lock:
            packer = self._sender.packer
            return packer.schema if packer else self._not_reentered(lambda: self._declare(lacking))

    def _not_reentered(self, job: Callable[[], _T]) -> _T:
        """Not a context manager: Ctrl-C could come between `__enter__` and the block, and leave `_busy` set."""
        if self._busy:
            raise RefusedError("a signal handler cannot send while the producer's first `send` is under way")
        try:
            self._busy = True
            return job()
        finally:
            self._busy = False

    def _fallback(self) -> Schema | None:
        """A new spool starts from the schema of its target's stream."""
        return self._sender.spool.target_schema() if self._sender.spool else None

    def _declare(self, lacking: Callable[[Schema], Schema]) -> Schema:
        stored = self._sender.connect().greet(None, Wait(self._sender.settings.stall_timeout)) or self._fallback()
        own = self.declared
        known = own if stored is None else stored.extend(own)
        added = lacking(known).items()
        self.declared = Schema(own.items() + added, own.inferred, own.empty.items())
        return Schema(known.items() + added)

    def _settle(self, first: Any, batched: bool) -> Rows | None:
        packer, video = self._sender.packer, self._sender.video
        if packer is not None:
            rows = _pack(packer, video, first, batched)
        elif agreed := self._agree(first, batched):
            packer, video, rows = agreed
        else:
            return None
        self._sender.start_sending(packer, video)
        return rows if video is None else None

    def _agree(self, first: Any, batched: bool) -> tuple[Packer, VideoPacker | None, Rows] | None:
        wait = Wait(self._sender.settings.stall_timeout)
        channel = self._sender.connect()
        declared = self.declared
        stored = channel.greet(None, wait)
        packer = video = rows = None
        while True:
            if channel.outbox.finished:
                raise channel.outbox.finished_error()
            base = stored or self._fallback()
            if base is None and batched and _is_empty(first):
                return None
            proposal = infer(first, declared, batched=batched) if base is None else base.extend(declared)
            if base is None and holds_weights(proposal):
                raise SchemaError(f"{TREE_FIELD}: this key marks a stream of weights. Rename it, or use a Publisher")
            welcome = channel.outbox.welcome
            assert welcome is not None
            if not welcome.takes_options and (keys := [key for key, field in declared.fields.items() if field.options]):
                raise RefusedError(f"{keys[0]}: {channel.link.name} is too old to store a field's options. Upgrade it")
            proposal.check_options(declared)
            schema = proposal.declaring(declared.fields)
            if rows is None or packer is None or (schema, schema.inferred) != (packer.schema, packer.schema.inferred):
                packer = Packer(schema, limit=welcome.sample_bytes)
                video = VideoPacker(packer, self._sender.settings.video_bytes) if video_keys(schema.fields) else None
                rows = _pack(packer, video, first, batched)
                check_sizes(packer.layout, rows, welcome.sample_bytes)
                wait = Wait(self._sender.settings.stall_timeout)  # compressing a large sample can take as long
            if proposal is stored:
                return packer, video, rows
            before = stored
            try:
                stored = channel.greet(proposal, wait)
            except SchemaError:
                # Another producer may have created the stream first, with a schema that this sample also fits.
                stored = channel.greet(None, wait)
                if stored == before:
                    raise


def _pack(packer: Packer, video: VideoPacker | None, first: Any, batched: bool) -> Rows:
    if video is not None:
        return video.check(first, batched)
    return packer.rows(first) if batched else packer.layout.collect([packer.row(first)])


def _is_empty(batch: Any) -> bool:
    return batch_length({key_of(path): leaf for path, leaf in leaves(batch) if not is_branch(leaf)}) == 0
