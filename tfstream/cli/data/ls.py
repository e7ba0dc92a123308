"""`tfstream ls`."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import click

from tfstream.cli.data.ls_producers import daemon_of, producer_lines, producer_rows
from tfstream.cli.locations import refuse_file, stream_in_folder
from tfstream.cli.options import json_option, keys_option
from tfstream.cli.printing import ago, echo, echo_json, table
from tfstream.client.sources.annotation_source import AnnotationSource
from tfstream.client.sources.opening import PATIENCE, list_streams, open_source
from tfstream.daemon.config.units import parse_duration
from tfstream.errors import CorruptionError, SchemaError, StorageError
from tfstream.objects.backend import is_url
from tfstream.store.format.layout import annotations_of
from tfstream.store.fs.rank_entries import named_readers
from tfstream.store.source import Source
from tfstream.store.state import Shard
from tfstream.text import size_text
from tfstream.wire.keys import client_keys
from tfstream.wire.sockets import is_address

DEFAULT_READER = "tcp://127.0.0.1:7451"
_TIMEOUT = 3.0


class _WatchedStream:
    """Makes one stream's row. It remembers the sealed shards, so that watching a long stream stays cheap."""

    def __init__(self, name: str, open_stream: Callable[[str], Source], served: bool) -> None:
        self.name = name
        self._served = served
        self._source = open_stream(name)
        self._annotations = AnnotationSource(self._source, open_stream(annotations_of(name)), name)
        self._sealed: list[Shard] = []
        self._last: tuple[float, int] | None = None  # the time and the stream's end at the last look

    def _is_local(self, shard: Shard) -> bool:
        """A daemon also lists the shards that only its archive still has, by their URLs."""
        return not (self._served and is_url(shard.path))

    def row(self) -> dict[str, Any]:
        oldest = next(filter(self._is_local, self._sealed), None) if self._served else None
        if oldest is not None and not all(map(self._is_local, self._source.shards(oldest.first, 1))):
            self._sealed = [shard for shard in self._sealed if shard.first < oldest.first]
        start = self._sealed[-1].first + self._sealed[-1].count if self._sealed else 0
        shards = self._sealed + self._source.shards(start)
        readers = named_readers(self._source.committed())
        state = self._source.state
        if state is None:
            raise StorageError("it has just been removed")
        shards = [shard for shard in shards if shard.first >= state.first]
        self._sealed = [shard for shard in shards if shard.sealed]
        end = shards[-1].first + shards[-1].count if shards else state.first  # `state` may be newer than they are
        local = list(filter(self._is_local, shards))
        last = self._last
        self._last = time.monotonic(), end
        return {
            "stream": self.name,
            "samples": sum(shard.count - shard.lost for shard in local),  # an archive may have holes
            "first": local[0].first if local else end,
            "end": end,
            "shards": len(local),
            "bytes": sum(shard.size for shard in local),
            "only_archived": sum(shard.count - shard.lost for shard in shards if not self._is_local(shard)),
            "annotations": self._annotations.count(),
            "finished": state.finished,
            "last_write": shards[-1].ended / 1e9 if shards else None,
            "rate": None if last is None else (end - last[1]) / (self._last[0] - last[0]),
            "readers": {name: {"offset": at, "lag": max(0, end - at)} for name, (at, _) in readers.items()},
        }

    def close(self) -> None:
        self._source.close()
        self._annotations.close()


def _interval(text: str) -> float:
    if not 0.05 <= (seconds := parse_duration(text)) <= 86400:
        raise ValueError("must be from 50ms to 1d")
    return seconds


@click.command("ls")
@click.argument("source", default=DEFAULT_READER)
@click.option("--producers", is_flag=True, help="List a daemon's producers instead, with those that have lately gone.")
@click.option("--watch", "-w", is_flag=True, help="Look again and again, and show each stream's rate.")
@click.option("--interval", type=_interval, default="1s", metavar="TIME", help="Between two looks.  [default: 1s]")
@keys_option()
@json_option("Print JSON; with --watch, one line for each look.")
def command(source: str, producers: bool, watch: bool, interval: float, keys: str | None, as_json: bool) -> None:
    """List the streams of SOURCE, with their sizes and the lag of their named readers.

    SOURCE is a reader address, a root, a stream's folder or an archive's URL. By default it is the daemon on this host.
    """
    refuse_file(source)
    only = ""
    if (stream := stream_in_folder(source)) is not None:
        source = stream.source
        only = stream.name
    looks = _producer_looks(source, only, keys) if producers else _stream_looks(source, only, keys, watch)
    keyed = (producers or is_address(source)) and client_keys(keys) is not None
    rows: list[dict[str, Any]] = []
    with contextlib.suppress(KeyboardInterrupt) if watch else contextlib.nullcontext():
        for rows in looks:
            if watch and not as_json and sys.stdout.isatty():
                click.clear()
            if as_json:
                echo_json(rows, None if watch else 2)
            else:
                echo(*(producer_lines(rows, source, keyed) if producers else _lines(rows, source, keyed, watch)))
            if not watch:
                break
            time.sleep(interval)
    if any("error" in row for row in rows):
        raise SystemExit(1)


def _producer_looks(source: str, only: str, keys: str | None) -> Iterator[list[dict[str, Any]]]:
    address = daemon_of(source)
    yield producer_rows(address, only, keys, _TIMEOUT)
    while True:  # through restarts of the daemon
        yield producer_rows(address, only, keys, None)


def _stream_looks(source: str, only: str, keys: str | None, watch: bool) -> Iterator[list[dict[str, Any]]]:
    open_stream = partial(open_source, source, keys=keys, timeout=None if watch else PATIENCE)
    watched: dict[str, _WatchedStream] = {}
    while True:
        rows = []
        names = [only] if only else list_streams(source, keys=keys, timeout=None if watched else _TIMEOUT)
        for name in watched.keys() - names:
            watched.pop(name).close()
        for name in names:
            if name not in watched:
                watched[name] = _WatchedStream(name, open_stream, is_address(source))
            try:
                rows.append(watched[name].row())
            except (CorruptionError, SchemaError, StorageError) as error:
                rows.append({"stream": name, "error": str(error)})
            if not watch or "error" in rows[-1]:
                watched.pop(name).close()
        yield rows


def _lines(rows: list[dict[str, Any]], source: str, keyed: bool, watch: bool) -> list[str]:
    if not rows:
        return [f"{source} has no streams {'that this key may read' if keyed else 'yet'}"]
    lines = [
        ["STREAM", "SAMPLES", "FIRST", "END", "SHARDS", "SIZE", "ANNOTATIONS", "SAMPLES/S", "LAST WRITE", "READERS"]
    ]
    for row in rows:
        if "error" not in row:
            counts = [f"{row[key]:,}" for key in ("samples", "first", "end", "shards")]
            size = size_text(row["bytes"])
            rate = "-" if row["rate"] is None else f"{row['rate']:,.0f}"
            readers = ", ".join(f"{name} (lag {reader['lag']:,})" for name, reader in row["readers"].items())
            last = "finished" if row["finished"] else ago(row["last_write"])
            lines.append([row["stream"], *counts, size, f"{row['annotations']:,}", rate, last, readers or "-"])
    if not watch:  # a rate takes two looks
        lines = [line[:7] + line[8:] for line in lines]
    if not any(row.get("annotations") for row in rows):
        lines = [line[:6] + line[7:] for line in lines]
    errors = [f"{row['stream']}: {row['error']}" for row in rows if "error" in row]
    archived = [
        f"{row['stream']}: {count:,} earlier samples are only in the archive, and readers still get them"
        for row in rows
        if (count := row.get("only_archived"))
    ]
    return [*table(lines, right=range(1, len(lines[0]) - 1)), *archived, *errors]
