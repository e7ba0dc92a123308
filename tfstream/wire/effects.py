"""Says what `rm` or `trim` would delete. It only reads a stream's files, which may be damaged."""

from __future__ import annotations

import bisect
import contextlib
import hashlib
import os
import shlex
from collections.abc import Iterable
from functools import partial

import numpy as np

from tfstream.errors import Error, ExpiredError, RefusedError
from tfstream.schema.batch import Array
from tfstream.schema.encoding_table import video_keys
from tfstream.store.format import annotation, shard_files
from tfstream.store.format.layout import COLUMNS, INDEX, JOURNAL, OPEN, SEALED, StreamFolder, annotations_of
from tfstream.store.fs import named_readers, rank_entries
from tfstream.store.fs.archive_notes import archived_end, is_unknown, noted_identity
from tfstream.store.policy import holds_weights
from tfstream.store.read.keyframes import oldest_keyframe
from tfstream.store.read.root_source import RootSource
from tfstream.store.state import STEP, StreamState
from tfstream.tfrecord.codec.frames import chain_length
from tfstream.wire import messages
from tfstream.wire import messages_pb2 as pb

_UNKNOWN = "unknown"


def identity_of(folder: StreamFolder) -> bytes | None:
    """None if there is no stream. With no readable journal it is known by the archive's note, or by its files."""
    try:
        files = folder.scan()
    except NotADirectoryError:
        return None
    for first in reversed(files[JOURNAL]):
        with contextlib.suppress(Error, OSError):
            return shard_files.open_journal(folder, first).header.identity
    if not files[JOURNAL] and not (any(files.values()) and folder.lock.exists()):
        return None
    signature = repr((folder.path.stat().st_ino, files)).encode()
    return noted_identity(folder) or hashlib.blake2b(signature, digest_size=16).digest()


def of_removal(folder: StreamFolder, identity: bytes, held: int | None) -> pb.Effect:
    """`held` is how far the stream is archived, if this process is the daemon that uploads it."""
    effect = pb.Effect(archived=archived_end(folder, identity) if held is None else held)
    effect.size = _size(f"{top}/{name}" for top, _, names in os.walk(folder.path) for name in names)
    annotations = StreamFolder(folder.root, annotations_of(folder.name))
    try:
        with contextlib.closing(_source(folder)) as source:
            state = _state(source)
            effect.start = state.first
            effect.stop = effect.end = state.end
            _describe(effect, source)
        with contextlib.closing(_source(annotations)) as source:
            effect.annotations = getattr(source.refresh(), "end", 0)
    except Error as error:
        effect.damage = messages.as_text(error)
    if effect.HasField("archived"):
        lacking = [_unarchived(effect)]
        if (count := effect.annotations - (archived_end(annotations, annotation.identity_for(identity)) or 0)) > 0:
            lacking.append(f"{count:,} of the annotations")
        if effect.damage:
            lacking.append("whatever the damage hides")
        effect.lacking = " and ".join(filter(None, lacking))
    elif is_unknown(folder.root):
        effect.lacking = _UNKNOWN
    return effect


def of_trim(folder: StreamFolder, asked: pb.Manage, limit: int, held: int | None) -> pb.Effect:
    """The whole shards that lie before the cut, and below the offset `limit`."""
    with contextlib.closing(_source(folder)) as source:
        state = _state(source)
        before = source.offset_at(asked.trim_time) if asked.HasField("trim_time") else asked.trim_offset
        if before > state.end:
            raise RefusedError(
                f"{folder.name} ends at offset {state.end}, so it has no offset {before}. "
                f"To delete every sample, give --before {state.end}"
            )
        weights = holds_weights(state.schema)
        kept = min(limit, state.end - weights, _oldest_needed(source, state, before))
        edges = [*(first for first in folder.scan()[JOURNAL] if state.first <= first < state.end), state.end]
        edges = edges[: bisect.bisect_right(edges, kept)] or [state.first]
        archived = archived_end(folder, state.identity) if held is None else held
        effect = pb.Effect(start=edges[0], stop=edges[-1], before=before, end=state.end, archived=archived)
        suffixes = (SEALED, OPEN, INDEX, COLUMNS, JOURNAL)
        effect.size = _size(folder.file_path(first, suffix) for first in edges[:-1] for suffix in suffixes)
        _describe(effect, source)
    if effect.HasField("archived") and not weights:  # of weights, the archive only ever takes the newest version
        effect.lacking = _unarchived(effect)
    elif effect.start < effect.stop and is_unknown(folder.root):
        effect.lacking = _UNKNOWN
    return effect


def spare_unarchived(stream: str, effect: pb.Effect) -> None:
    """Refuses a deletion of what the archive lacks."""
    if effect.lacking == _UNKNOWN:
        raise RefusedError(
            f"this root has no note of whether {stream} is archived, as after an older daemon, so nothing was "
            "deleted. Start today's daemon on it once. Or add --unarchived, if it has no archive"
        )
    if effect.lacking:
        raise RefusedError(
            f"the archive still lacks {effect.lacking} of {stream}, so nothing was deleted. Stop its producers, run "
            "`tfstream seal`, and let the daemon upload the rest. Or add --unarchived to lose it"
        )


def _source(folder: StreamFolder) -> RootSource:
    return RootSource(folder.root, folder.name, mapped=False)


def _state(source: RootSource) -> StreamState:
    if (state := source.refresh()) is None:
        path = str(source.folder.path)
        raise RefusedError(f"{path} has no journal. Run: tfstream repair {shlex.quote(path)}")
    return state


def _size(paths: Iterable[str]) -> int:
    size = 0
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            size += os.lstat(path).st_size
    return size


def _describe(effect: pb.Effect, source: RootSource) -> None:
    """Adds the times of the effect's samples, and the named readers that still need some."""
    if effect.start == effect.stop:
        return
    with contextlib.suppress(Error, IndexError):  # damage, or retention, which may have been faster
        effect.started = source.shards(effect.start, 1)[0].started
        effect.ended = source.shards(effect.stop - 1, 1)[0].ended
    with contextlib.suppress(OSError):
        for name, (offset, _) in rank_entries.named_readers(named_readers.committed(source.folder)).items():
            if offset < effect.stop:
                effect.readers.add(name=name, offset=offset)


def _unarchived(effect: pb.Effect) -> str:
    start = max(effect.start, effect.archived)
    return f"offsets {start} up to {effect.stop}" if start < effect.stop else ""


def _oldest_needed(source: RootSource, state: StreamState, offset: int) -> int:
    """The samples from `offset` on need no sample before this one. Video frames need those back to their keyframe."""
    chain = max((chain_length(state.schema.fields[key]) for key in video_keys(state.schema.fields)), default=1)
    if chain == 1 or not state.first < offset < state.end + (not state.finished):
        return offset
    return oldest_keyframe(partial(_steps, source, stop=offset), state.first, offset, chain)


def _steps(source: RootSource, start: int, stop: int) -> tuple[Array, Array]:
    offsets = [np.empty(0, np.int64)]
    steps = [np.empty(0, STEP)]
    while start < stop:
        try:
            steps.append(source.steps(start, stop))
        except ExpiredError as gap:
            start = gap.stop
        else:
            offsets.append(start + np.arange(len(steps[-1])))
            start += len(steps[-1])
    return np.concatenate(offsets), np.concatenate(steps)
