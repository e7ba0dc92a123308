"""Writes one file, with its index and its schema. Nothing has its final name until all of it is on disk."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

from tfstream import limits
from tfstream.atomic import PendingFile
from tfstream.attributes import StrictAttributes
from tfstream.errors import RefusedError, SchemaError, StorageError
from tfstream.schema import json_form, tree
from tfstream.schema.arrays import BYTES_LIKE
from tfstream.schema.infer import infer
from tfstream.schema.packer import Packer, batch_length
from tfstream.schema.rows import Buffer, Rows
from tfstream.schema.schema import Schema
from tfstream.text import logger, printable
from tfstream.tfrecord import writer_input
from tfstream.tfrecord.codec import framing, schemaless_encoder
from tfstream.tfrecord.codec.encoder import Encoder
from tfstream.tfrecord.codec.framing import Records
from tfstream.tfrecord.discovery import paths
from tfstream.tfrecord.discovery.paths import Declared, PathLike
from tfstream.tfrecord.index import index_text
from tfstream.tfrecord.io import compression as compressions
from tfstream.tfrecord.io.replacing import Renames, replacement_for

_HELD_BYTES = 64 * limits.MIB  # a larger batch is checked in one pass, and written in a second

log = logger()


def write(
    path: PathLike,
    data: Mapping[str, Any] | Iterable[Mapping[str, Any]],
    *,
    schema: Declared = None,
    compression: str | None = None,
    progress: bool = False,
) -> int:
    """Writes a file, and returns its number of records. If it fails, whatever was at `path` stays as it was.

    Args:
        path: the file. Its index and its schema are put beside it.
        data: a dict of columns, which may be memory-mapped and larger than memory; or any iterable of samples.
            A DataFrame and a structured array are columns, and a map-style dataset is samples.
        schema: a nested dict of `Field`, for all fields or some. The rest come from the columns or the first sample.
        compression: "gzip", "zlib" or None.
        progress: whether to show a progress bar.
    """
    data = writer_input.columns_or_samples(data)
    with Writer(path, schema=schema, compression=compression) as writer, contextlib.ExitStack() as stack:
        bar = None
        if progress:
            from tqdm import tqdm

            total = len(data) if isinstance(data, Sized) else None
            bar = stack.enter_context(tqdm(total=total, desc=printable(os.path.basename(writer.path)), unit=" samples"))
        if isinstance(data, Mapping):
            packer, flat = writer._columns(data)
            writer._adopt(packer)
            if bar is not None:
                bar.reset(batch_length(flat))
            for rows in writer_input.blocks(packer, flat):
                writer._put_rows(rows)
                if bar is not None:
                    bar.update(rows.count)
        else:
            for sample in data:
                try:
                    writer.write(sample)
                except SchemaError as error:
                    raise SchemaError(f"sample {writer.count}: {error}") from None
                if bar is not None:
                    bar.update()
    return writer.count


class Writer(StrictAttributes):
    """Writes a file piece by piece. It appears on `close`; an exception that leaves a `with` block discards it.

    A sample or a batch that is refused leaves no trace, and the writer goes on. The arguments are those of
    `write`. `count` is the number of records so far. A writer is for one thread at a time.
    """

    def __init__(self, path: PathLike, *, schema: Declared = None, compression: str | None = None) -> None:
        self._path = paths.as_text(path)
        if (other := paths.namesake(self.path)) is not None:
            raise RefusedError(f"{self.path} would share its index and its schema with {other}. Choose another name")
        self._count = 0
        self._declared = Schema.of(schema)
        self._declared.check_writable()
        self._declared.refuse_video()
        name = compressions.named(compression)
        self._deflater = compressions.deflater(name) if name else None
        self._packer: Packer | None = None
        self._encoder: Encoder | None = None
        self._waiting: list[bytes] = []  # for the next block: all packed rows, or all payloads
        self._waiting_are_rows = True
        self._waiting_bytes = 0
        self._position = 0  # in the uncompressed file
        self._state = "open"
        self._schema_path = os.path.abspath(paths.schema_path(self.path))
        self._files: list[PendingFile] = []  # the records, then each index
        self._finalizer = weakref.finalize(self, _discard_unclosed, self.path, self._files, os.getpid())
        with self._discarding_on_error():
            for name in (self.path, paths.index_path(self.path)):
                self._files.append(replacement_for(name))
            other = paths.index_path(str(self._files[0].path))  # another file, if the path is a link
            if os.path.isfile(other) and os.path.realpath(other) != str(self._files[1].path):
                self._files.append(replacement_for(other))

    @property
    def path(self) -> str:
        return self._path

    @property
    def count(self) -> int:
        return self._count

    def __enter__(self) -> Writer:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self.discard()

    def write(self, sample: Mapping[str, Any]) -> None:
        """Adds one sample."""
        packer = self._packer or Packer(infer(sample, self._declared))
        row = packer.row(sample)
        if packer is not self._packer:
            self._adopt(packer)
        self._add(row, is_row=True)

    def write_batch(self, columns: Mapping[str, Any]) -> None:
        """Adds samples that are given as columns: all of them, or none."""
        packer, flat = self._columns(columns)
        held: list[Rows] = []
        size = 0
        for rows in writer_input.blocks(packer, flat):
            size += len(rows.data)
            held = [*held, rows] if size <= _HELD_BYTES else []
        self._adopt(packer)
        for rows in held or writer_input.blocks(packer, flat):
            self._put_rows(rows)

    def write_record(self, payload: Buffer) -> None:
        """Adds a record that holds any bytes, such as a serialized protobuf message."""
        if not isinstance(payload, BYTES_LIKE):
            raise SchemaError(f"a record's payload is bytes, got {type(payload).__name__}. Serialize or encode it")
        size = memoryview(payload).nbytes
        if size > limits.RECORD_BYTES:
            raise SchemaError(f"a record of {size} bytes is over the limit of {limits.RECORD_BYTES}")
        self._add(bytes(payload), is_row=False)

    def write_sequence(self, context: Mapping[str, Any], steps: Mapping[str, Iterable[Any]]) -> None:
        """Adds a SequenceExample. Values are flattened, and stored as int64, float32 or bytes."""
        self.write_record(schemaless_encoder.sequence_example(context, steps))

    def close(self) -> None:
        """Syncs the file, and gives it its name."""
        if self._state in ("closed", "discarded"):
            return
        self._check_open()
        with self._discarding_on_error():
            self._drain()
            if self._deflater is not None:
                self._files[0].write(self._deflater.flush())
            schema = self._packer.schema if self._packer else self._declared
            text = json_form.dumps(schema).replace('{"path"', '\n  {"path"').encode() + b"\n" if len(schema) else None
            for file in self._files:
                file.finish()
            self._publish(text)
        self._state = "closed"
        self._finalizer.detach()

    def discard(self) -> None:
        """Ends without a file. It does nothing after `close`."""
        if self._finalizer.detach():
            self._state = "discarded"
            for file in self._files:
                file.discard()

    def _publish(self, schema: bytes | None) -> None:
        """Renames the files in an order in which a crash never pairs records with the wrong schema or index.

        While old records are being replaced, a schema file that changes is empty, which readers refuse. Other tools
        trust an index, so there is none during that time.
        """
        records, *indexes = self._files
        places = [self._schema_path]
        if os.path.exists(target := paths.schema_path(str(records.path))):  # another file, if the path is a link
            places = [target] if os.path.realpath(self._schema_path) == os.path.realpath(target) else [target, *places]
        changed = [place for place in places if not _holds(place, schema)]

        def publish_sidecars() -> None:
            for place in changed:
                renames.write(place, schema)
            for index in indexes:
                renames.publish(index)
            renames.sync()

        with Renames() as renames:
            if records.path.exists():
                for place in changed:
                    renames.write(place, b"")
                for index in indexes:
                    renames.write(index.path, None)
                renames.sync()
                renames.publish(records)
                renames.sync()
                publish_sidecars()
            else:
                publish_sidecars()
                renames.publish(records)
                renames.sync()

    def _check_open(self) -> None:
        if self._state != "open":
            raise RefusedError(f"the writer of {self.path} is {self._state}")

    @contextlib.contextmanager
    def _discarding_on_error(self) -> Iterator[None]:
        """Discards the file if the block fails: after half a write, the file can never be whole."""
        try:
            yield
        except BaseException as error:
            self.discard()
            self._state = "broken by an earlier error, and has left no file"
            if isinstance(error, OSError):
                raise StorageError(f"cannot write {self.path}: {error.strerror or error}") from error
            raise

    def _adopt(self, packer: Packer) -> None:
        """Fixes the schema, once the first sample or batch has been accepted."""
        self._check_open()
        if packer is not self._packer:
            json_form.dumps(packer.schema)  # a schema that is too large to save is refused here, not in `close`
            self._encoder = Encoder(packer.schema)
            self._packer = packer

    def _columns(self, columns: Mapping[str, Any]) -> tuple[Packer, dict[str, Any]]:
        """The packer for a batch, inferred if there is none yet, and the batch as flat columns."""
        packer = self._packer
        if packer is None:
            leaves = tree.leaves(columns, set(self._declared.paths.values()))
            typical = tree.build((path, writer_input.typical(value)) for path, value in leaves)
            packer = Packer(infer(typical, self._declared, batched=True))
        flat = packer.schema.flatten(columns)
        return packer, {key: writer_input.sliceable(value) for key, value in flat.items()}

    def _add(self, piece: bytes, is_row: bool) -> None:
        self._check_open()
        if len(piece) > writer_input.BLOCK_BYTES and is_row:  # encoded at once, so that one over the limit is refused
            assert self._packer is not None
            self._put_rows(self._packer.layout.collect([piece]))
            return
        if (
            is_row != self._waiting_are_rows
            or self._waiting_bytes >= writer_input.BLOCK_BYTES
            or len(self._waiting) >= writer_input.BLOCK_SAMPLES
        ):
            with self._discarding_on_error():
                self._drain()
            self._waiting_are_rows = is_row
        self._waiting.append(piece)
        self._waiting_bytes += len(piece)
        self._count += 1

    def _drain(self) -> None:
        waiting = self._waiting
        self._waiting = []
        self._waiting_bytes = 0
        if waiting and self._waiting_are_rows:
            assert self._encoder is not None
            self._put(self._encoder.encode(self._encoder.layout.collect(waiting)))
        elif waiting:
            self._put(framing.frame_all(waiting))

    def _put_rows(self, rows: Rows) -> None:
        assert self._encoder is not None
        with self._discarding_on_error():
            self._drain()
        # One negative number widens its column tenfold, so each block starts afresh.
        self._encoder.reset()
        records = self._encoder.encode(rows)
        with self._discarding_on_error():
            self._put(records)
        self._count += rows.count

    def _put(self, records: Records) -> None:
        data = records.data.data
        self._files[0].write(data if self._deflater is None else self._deflater.compress(data))
        text = index_text(records.sizes, self._position)
        for index in self._files[1:]:
            index.write(text)
        self._position += len(data)


def _holds(path: str, content: bytes | None) -> bool:
    """Whether this is the file's content. None stands for no file."""
    if content is None or not os.path.isfile(path):
        return content is None and not os.path.isfile(path)
    with contextlib.suppress(PermissionError), open(path, "rb") as file:
        return file.read(len(content) + 1) == content
    return False


def _discard_unclosed(path: str, files: list[PendingFile], owner: int) -> None:
    if os.getpid() == owner:
        log.warning("%s was not written, because its Writer was never closed. Use it in a `with` block", path)
    for file in files:
        file.discard()
