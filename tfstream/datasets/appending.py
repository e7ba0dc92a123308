"""`tfstream convert` into a stream: each sample once, even if the command is interrupted, repeated or run in parallel.

A first pass checks the whole input, and takes a digest of the samples that it gives. That digest serves as a
forwarder's id, and the samples' places as their numbers. So the stream knows how many it has, and there is no state
anywhere else. Any other input or option that changes a sample gives another id, of which the stream has nothing.

A deliberate repeat numbers on: of an input with N samples, copy K has the numbers from K * N on.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import IO

import numpy as np
from crc32c import crc32c

from tfstream import limits
from tfstream.client.producer.annotation_forwarder import send_annotations
from tfstream.client.producer.size_check import check_sizes
from tfstream.client.transport.ingest_channel import IngestChannel, check_target, link_to
from tfstream.client.waiting import Wait
from tfstream.datasets.converting import Conversion, Load, Written
from tfstream.datasets.episode_keys import EPISODE
from tfstream.errors import Error, RefusedError, SchemaError, StorageError
from tfstream.schema import json_form
from tfstream.schema.encoding_table import video_keys
from tfstream.schema.schema import Schema
from tfstream.store.format import annotation
from tfstream.store.policy import TREE_FIELD, Policy, holds_weights
from tfstream.tfrecord.codec.decoder import Decoder
from tfstream.tfrecord.codec.framing import Records
from tfstream.wire.ingest_client import Outbox

_BUFFER_BYTES = 32 * limits.MIB
_PATIENCE = 30.0  # seconds without progress, at the first contact and at the end. In between there is no limit
_POLICY = Policy(min_free=64 * limits.MIB)  # of a root, as a `Producer` writes it
_FORGOTTEN = "cannot tell which"  # in the refusal of `ProducerTable.number`


def to_stream(target: str, load: Load, stream: str, keys: str | None, again: bool) -> Written:
    """The end of a stream. An append cannot be undone, so all of the input is checked before any is sent."""
    check_target(target, stream)
    conversion = load()
    split = conversion.only_split("a stream")
    conversion.require_fields("a stream")
    connect = functools.partial(link_to, target, stream, keys, _POLICY)
    with contextlib.ExitStack() as stack:
        # Video is small, and slow to encode again. So the first pass keeps it for the second.
        spool = stack.enter_context(tempfile.TemporaryFile()) if video_keys(conversion.schema.fields) else None
        checked = _CheckedInput(conversion, split, spool)
        outbox = Outbox(stream, checked.id, forwarder=True)
        outbox.name = "convert"
        outbox.sent = int(not again)  # an earlier run may have sent some: a stream that cannot tell has to refuse
        channel = stack.enter_context(contextlib.closing(IngestChannel(connect(), outbox)))
        schema = _agree(channel, conversion.schema)
        had = outbox.confirmed % checked.count
        is_whole = outbox.confirmed > 0 and not had and not again
        if not is_whole:
            _send(channel, schema, checked)
        send_annotations(channel, connect, checked.id, checked.annotations, _PATIENCE)
    notes = conversion.source.notes
    if is_whole:
        notes.insert(0, f"The stream already has all {checked.count} samples. To append them once more, give --again")
    elif had:
        notes.insert(0, f"Resumed: the stream already had the first {had} of the {checked.count} samples")
    return f"stream {stream} at {target}", {split: 0 if is_whole else checked.count - had}


class _CheckedInput:
    """Reads a conversion through, for its `id`, its `count` and the `annotations` of the episodes that it has."""

    def __init__(self, conversion: Conversion, split: str, spool: IO[bytes] | None) -> None:
        self._conversion = conversion
        self._split = split
        self._spool = spool
        self._checksums: list[int] = []  # of each block
        self.count = 0
        annotated = conversion.annotations
        ids = Decoder(conversion.schema.select(EPISODE)) if annotated else None
        present: set[int] = set()
        digest = hashlib.sha256()
        for records in conversion.records(split, None, "checking"):
            digest.update(records.data.data)
            self._checksums.append(crc32c(records.data.data))
            self.count += len(records)
            if ids is not None:
                present.update(np.unique(ids.decode(records)[EPISODE].astype(np.int64)).tolist())
            if spool is not None:
                _save(spool, records)
        if not self.count:
            raise RefusedError("the input has no samples, so there is nothing to write")
        order = None if conversion.shuffle is None else (conversion.shuffle, split)
        digest.update(f"{order} {json_form.dumps(conversion.schema)}".encode())
        self.id = digest.digest()[:16]
        self.annotations = [(id, annotation.dumps(values)) for id, values in annotated.items() if id in present]

    def records(self) -> Iterator[Records]:
        """The same samples again, in the order in which they are appended."""
        blocks = self._read_again() if self._spool is None else self._spooled(self._spool)
        return self._conversion.ordered(blocks, self._split, tempfile.gettempdir())

    def _spooled(self, spool: IO[bytes]) -> Iterator[Records]:
        spool.seek(0)
        return (Records(np.load(spool), np.load(spool)) for _ in self._checksums)

    def _read_again(self) -> Iterator[Records]:
        """Stops before a block that differs, or its samples would be stored under the id of others."""
        blocks = self._conversion.records(self._split, None)
        for checksum in self._checksums:
            records = next(blocks, None)
            if records is None or crc32c(records.data.data) != checksum:
                raise RefusedError("the input has changed since it was checked. Convert it when nothing writes to it")
            yield records


def _save(spool: IO[bytes], records: Records) -> None:
    try:
        np.save(spool, records.data)
        np.save(spool, records.sizes)
    except OSError as error:
        raise StorageError(f"video needs room in {tempfile.gettempdir()}: {error}. TMPDIR names another") from error


def _agree(channel: IngestChannel, own: Schema) -> Schema:
    """The stream's schema, once it has all the fields of `own`. One that cannot take the samples is not changed."""
    outbox = channel.outbox
    try:
        stored = channel.greet(None, Wait(_PATIENCE))
    except RefusedError as error:
        if _FORGOTTEN not in str(error):
            raise
        raise RefusedError(
            f"{outbox.stream} remembers only its last {limits.REMEMBERED_PRODUCERS} conversions and forwarders, so it "
            "cannot tell whether it has this input already. If it does not, give --again"
        ) from None
    if stored is None and holds_weights(own):
        raise SchemaError(f"{TREE_FIELD}: this key marks a stream of weights. Rename it with --fields")
    assert outbox.welcome is not None
    if not outbox.welcome.takes_options and (keys := [key for key, field in own.fields.items() if field.options]):
        raise RefusedError(f"{keys[0]}: {channel.link.name} is too old to store a field's options. Upgrade it")
    proposal = own if stored is None else stored.extend(own)
    proposal.check_options(own)
    if lacking := [key for key, field in proposal.fields.items() if key not in own.fields and field.default is ...]:
        raise SchemaError(f"the stream {outbox.stream} needs {', '.join(lacking):.400}, which the input does not have")
    if proposal is not stored:
        stored = channel.greet(proposal, Wait(_PATIENCE))
    assert stored is not None
    return stored


def _send(channel: IngestChannel, schema: Schema, checked: _CheckedInput) -> None:
    """Completes the copy that the stream has begun, or else appends one."""
    outbox = channel.outbox
    if outbox.finished:
        raise outbox.finished_error()
    first = outbox.confirmed - outbox.confirmed % checked.count
    try:
        _queue(channel, Decoder(schema), checked.records(), first)
        _wait(channel, lambda: outbox.confirmed >= first + checked.count, _PATIENCE)
    except Error as error:
        outbox.crashed = True
        if stored := outbox.confirmed - first:
            error.args = (
                f"{error}. The first {stored} samples are in the stream, and the same command sends the rest",
            )
        raise


def _queue(channel: IngestChannel, decoder: Decoder, blocks: Iterable[Records], number: int) -> None:
    """`number` is that of the first record. Those that are confirmed, also to another process, are passed over."""
    outbox = channel.outbox
    assert outbox.welcome is not None
    for records in blocks:
        outbox.number = max(number, outbox.confirmed)
        if (done := outbox.number - number) < len(records):
            rows = decoder.rows(records.slice(done, len(records)))
            check_sizes(decoder.layout, rows, outbox.welcome.sample_bytes)
            for part in rows.split(outbox.message_bytes, outbox.welcome.message_samples):
                outbox.add([part.data], part.count, len(decoder.schema))
            _wait(channel, lambda: outbox.error is None and outbox.bytes < _BUFFER_BYTES, None)
        number += len(records)


def _wait(channel: IngestChannel, done: Callable[[], bool], patience: float | None) -> None:
    """Pumps until `done`. Gives up after `patience` seconds in which nothing has moved."""
    outbox = channel.outbox

    def has_moved(before: tuple[int, int]) -> bool:
        return done() or (outbox.confirmed, outbox.progress) != before

    channel.pump()
    while not done():
        moved = functools.partial(has_moved, (outbox.confirmed, outbox.progress))
        channel.until(moved, Wait(patience), lambda: "confirmations from ")
