"""`tfstream convert` into a stream: each sample once, even if the command is interrupted, repeated or run in parallel.

A first pass checks the whole input, and takes a digest of the samples that it gives. That digest serves as a
forwarder's id, and the samples' places as their numbers. So the stream knows how many it has, and there is no state
anywhere else. Any other input or option that changes a sample gives another id, of which the stream has nothing.

A deliberate repeat numbers on: of an input with N samples, copy K has the numbers from K * N on.

Steps of episodes that the stream has from another conversion keep their numbers, and are sent as a gap. Two
conversions of episodes would both find that the stream lacks one, so those of one host take turns.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import hashlib
import socket
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import IO

import numpy as np
from crc32c import crc32c

from tfstream import limits
from tfstream.client.producer.annotation_forwarder import send_annotations
from tfstream.client.producer.size_check import check_sizes
from tfstream.client.sources.source_set import SourceSet
from tfstream.client.transport.ingest_channel import IngestChannel, check_target, link_to
from tfstream.client.transport.local_link import LOCAL_POLICY
from tfstream.client.waiting import Wait
from tfstream.datasets.converting import Conversion, Load, Written
from tfstream.datasets.episode_keys import EPISODE
from tfstream.datasets.inputs.episodes import EpisodeInput
from tfstream.datasets.known_steps import KnownSteps
from tfstream.errors import BadArgument, Error, RefusedError, SchemaError, StorageError
from tfstream.schema import json_form
from tfstream.schema.encoding_table import video_keys
from tfstream.schema.schema import Schema
from tfstream.store.format import annotation
from tfstream.store.policy import TREE_FIELD, holds_weights
from tfstream.store.state import has_steps
from tfstream.tfrecord.codec.decoder import Decoder
from tfstream.tfrecord.codec.framing import Records
from tfstream.wire.ingest_client import Outbox
from tfstream.wire.sockets import is_address

_BUFFER_BYTES = 32 * limits.MIB
_PATIENCE = 30.0  # seconds without progress, at the first contact and at the end. In between there is no limit
_FORGOTTEN = "cannot tell which"  # in the refusal of `ProducerTable.number`


def to_stream(target: str, load: Load, stream: str, keys: str | None, again: bool, reader: str | None) -> Written:
    """The end of a stream. An append cannot be undone, so all of the input is checked before any is sent."""
    check_target(target, stream)
    if reader is not None and not is_address(target):
        raise BadArgument("--reader is for an output that is a daemon's ingest address")
    conversion = load()
    split = conversion.only_split("a stream")
    conversion.require_fields("a stream")
    connect = functools.partial(link_to, target, stream, keys, LOCAL_POLICY)
    with contextlib.ExitStack() as stack:
        # Video is small, and slow to encode again. So the first pass keeps it for the second.
        spool = stack.enter_context(tempfile.TemporaryFile()) if video_keys(conversion.schema.fields) else None
        checked = _CheckedInput(conversion, split, spool)
        if checked.lengths and is_address(target):  # a root has its writer's lock
            stack.enter_context(_turn(target, stream))
        outbox = Outbox(stream, checked.id, forwarder=True)
        outbox.name = "convert"
        outbox.sent = int(not again)  # an earlier run may have sent some: a stream that cannot tell has to refuse
        channel = stack.enter_context(contextlib.closing(IngestChannel(connect(), outbox)))
        schema = _agree(channel, conversion.schema)
        had = outbox.confirmed % checked.count
        is_whole = outbox.confirmed > 0 and not had and not again
        known = KnownSteps()
        if checked.lengths and not is_whole and outbox.seen:
            source = (reader or _reader_beside(target, outbox, keys)) if is_address(target) else target
            if source is not None:
                known = KnownSteps.read(source, stream, keys, schema, checked.lengths)
            elif again or outbox.seen != outbox.confirmed:  # or else earlier runs account for all that it has
                raise RefusedError(
                    f"{stream} has samples already, and could not be read to see whether they are of these episodes. "
                    "Give the daemon's reader address with --reader, and a key that may read the stream"
                )
            _refuse_shared_ids(known, checked, stream, again=again, resumes=had > 0)
        sent = 0 if is_whole else _send(channel, schema, checked, known)
        send_annotations(channel, connect, checked.id, checked.annotations, _PATIENCE)
    notes = conversion.source.notes
    if is_whole:
        cure = "" if checked.lengths else ". To append them once more, give --again"
        notes.insert(0, f"The stream already has all {checked.count} samples{cure}")
    elif had and sent:
        notes.insert(0, f"Resumed: the stream already had the first {had} of the {checked.count} samples")
    if not is_whole and had + sent < checked.count:
        notes.insert(
            0, f"Skipped episodes that the stream already has: {len(known.whole)} ({checked.count - sent} samples)"
        )
    return f"stream {stream} at {target}", {split: sent}


@contextlib.contextmanager
def _turn(target: str, stream: str) -> Iterator[None]:
    """A lock among the processes of this host: an abstract socket's name, which leaves no file and ends with them."""
    name = "\0tfstream-convert-" + hashlib.sha256(ascii((target, stream)).encode()).hexdigest()
    wait = Wait(None)
    with socket.socket(socket.AF_UNIX) as lock:
        while sys.platform == "linux":
            try:
                lock.bind(name)
                break
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
            wait.check(f"another conversion of episodes into {stream} to end")
            time.sleep(0.05)
        yield


def _reader_beside(target: str, outbox: Outbox, keys: str | None) -> str | None:
    """The reader address that the daemon names, if this very stream can be read there from here."""
    assert outbox.welcome is not None
    address = outbox.welcome.reader
    if address.startswith("tcp://") and target.startswith("tcp://"):
        address = f"{target.rpartition(':')[0]}:{address.rpartition(':')[2]}"
    elif not (is_address(address) and target.startswith("ipc://")):  # it is of use only on the daemon's host
        return None
    with contextlib.suppress(Error), contextlib.closing(SourceSet(address, outbox.stream, keys=keys)) as sources:
        if (state := sources.all[0].refresh()) is not None and state.identity == outbox.identity:
            return address
    return None


def _refuse_shared_ids(known: KnownSteps, checked: _CheckedInput, stream: str, *, again: bool, resumes: bool) -> None:
    if checked.has_own_ids and not resumes and (shared := [*known.whole, *known.partial]):
        raise RefusedError(
            f"the input keeps its episodes' ids, and {stream} has {len(shared)} of them already, such as {shared[0]}. "
            "An id names one episode. Export the input without those, or convert it into another stream"
        )
    if again and len(known.whole) == len(checked.lengths):
        raise RefusedError(
            f"{stream} has all of these episodes, and an id names one episode, so --again cannot repeat them. "
            "Convert them into another stream"
        )


class _CheckedInput:
    """Reads a conversion through, for its `id`, its `count`, and the `lengths` and `annotations` of its episodes."""

    def __init__(self, conversion: Conversion, split: str, spool: IO[bytes] | None) -> None:
        self._conversion = conversion
        self._split = split
        self._spool = spool
        self._checksums: list[int] = []  # of each block
        self.count = 0
        annotated = conversion.annotations
        source = conversion.source
        self.has_own_ids = isinstance(source, EpisodeInput) and source.has_own_ids
        has_episodes = isinstance(source, EpisodeInput) and conversion.keeps_ids and has_steps(conversion.schema)
        ids = Decoder(conversion.schema.select(EPISODE)) if annotated or has_episodes else None
        present: Counter[int] = Counter()
        digest = hashlib.sha256()
        for records in conversion.records(split, None, "checking"):
            digest.update(records.data.data)
            self._checksums.append(crc32c(records.data.data))
            self.count += len(records)
            if ids is not None:
                present.update(ids.decode(records)[EPISODE].astype(np.int64).ravel().tolist())
            if spool is not None:
                _save(spool, records)
        if not self.count:
            raise RefusedError("the input has no samples, so there is nothing to write")
        order = None if conversion.shuffle is None else (conversion.shuffle, split)
        digest.update(f"{order} {json_form.dumps(conversion.schema)}".encode())
        self.id = digest.digest()[:16]
        self.lengths = present if has_episodes else {}  # by id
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


def _send(channel: IngestChannel, schema: Schema, checked: _CheckedInput, known: KnownSteps) -> int:
    """Completes the copy that the stream has begun, or else appends one. Returns how many samples it lacked."""
    outbox = channel.outbox
    if outbox.finished:
        raise outbox.finished_error()
    first = outbox.confirmed - outbox.confirmed % checked.count
    try:
        count = _queue(channel, Decoder(schema), checked.records(), first, known)
        _wait(channel, lambda: not outbox.bytes, _PATIENCE)
        return count
    except Error as error:
        outbox.crashed = True
        if stored := outbox.confirmed - first:
            error.args = (
                f"{error}. The first {stored} samples are in the stream, and the same command sends the rest",
            )
        raise


def _queue(channel: IngestChannel, decoder: Decoder, blocks: Iterable[Records], number: int, known: KnownSteps) -> int:
    """`number` is that of the first record. Those that are confirmed, also to another process, are passed over."""
    outbox = channel.outbox
    assert outbox.welcome is not None
    had = outbox.confirmed
    count = 0
    for records in blocks:
        for start, stop in known.runs_without(records):
            count += max(0, number + stop - max(had, number + start))
            outbox.number = max(outbox.number, outbox.confirmed)
            if (start := max(start, outbox.number - number)) >= stop:
                continue
            rows = decoder.rows(records.slice(start, stop))
            check_sizes(decoder.layout, rows, outbox.welcome.sample_bytes)
            for part in rows.split(outbox.message_bytes, outbox.welcome.message_samples):
                gap = max(0, number + start - outbox.number)
                outbox.add([part.data], part.count, len(decoder.schema), skipped=gap)
            _wait(channel, lambda: outbox.error is None and outbox.bytes < _BUFFER_BYTES, None)
        number += len(records)
    return count


def _wait(channel: IngestChannel, done: Callable[[], bool], patience: float | None) -> None:
    """Pumps until `done`. Gives up after `patience` seconds in which nothing has moved."""
    outbox = channel.outbox

    def has_moved(before: tuple[int, int]) -> bool:
        return done() or (outbox.confirmed, outbox.progress) != before

    channel.pump()
    while not done():
        moved = functools.partial(has_moved, (outbox.confirmed, outbox.progress))
        channel.until(moved, Wait(patience), lambda: "confirmations from ")
