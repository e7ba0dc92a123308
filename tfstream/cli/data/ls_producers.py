"""The rows and the table of `tfstream ls --producers`. Only a daemon knows its producers."""

from __future__ import annotations

import time
from contextlib import closing
from typing import Any

from tfstream.cli.printing import ago, table
from tfstream.client.transport.manage import ingest_address_of
from tfstream.client.transport.requests import Requester
from tfstream.errors import RefusedError
from tfstream.wire import messages_pb2 as pb
from tfstream.wire.sockets import Connection, is_address


def daemon_of(source: str) -> str:
    """The address at which to ask: `source` itself, or that of the daemon which serves this root."""
    if is_address(source):
        return source
    if "://" not in source and (address := ingest_address_of(source)):
        return address
    raise RefusedError(f"no daemon serves {source}, and only a daemon knows its producers. Give a daemon's address")


def producer_rows(address: str, stream: str, keys: str | None, timeout: float | None) -> list[dict[str, Any]]:
    """By stream and name, and then in order of arrival. An empty `stream` stands for all."""
    rows: list[dict[str, Any]] = []
    request = pb.Request(stream=stream, producers=0)
    with closing(Requester(lambda: Connection(address, keys), timeout, timeout, address)) as daemon:
        while True:
            reply = daemon.call(request)[0]
            rows += map(_row, reply.producers)
            if not reply.offset:
                return sorted(rows, key=lambda row: (row["stream"], row["name"]))
            request.producers = reply.offset


def _row(status: pb.ProducerStatus) -> dict[str, Any]:
    now = time.time()  # the daemon gives ages, so the two clocks need not agree
    return {
        "name": status.name,
        "stream": status.stream,
        "process": status.process or None,
        "key": status.key or None,
        "state": status.state,
        "samples": status.samples,
        "rate": status.rate,
        "backlog": status.backlog,
        "dropped": status.dropped,
        "last_sample": now - status.since_sample if status.samples else None,
        "last_heard": now - status.since_heard,
    }


def producer_lines(rows: list[dict[str, Any]], source: str, keyed: bool) -> list[str]:
    if not rows:
        return [f"{source} has had no producers lately" + (" of streams that this key may read" if keyed else "")]
    lines = [
        ["NAME", "STREAM", "KEY", "STATE", "SAMPLES/S", "BACKLOG", "DROPPED", "LAST SAMPLE", "LAST HEARD", "PROCESS"]
    ]
    for row in rows:
        rate = f"{row['rate']:,.{1 if 0 < row['rate'] < 10 else 0}f}"
        counts = [rate, f"{row['backlog']:,}", f"{row['dropped']:,}"]
        times = [ago(row["last_sample"]), ago(row["last_heard"])]
        lines.append(
            [row["name"], row["stream"], row["key"] or "-", row["state"], *counts, *times, row["process"] or "-"]
        )
    if all(row["process"] in (None, row["name"]) for row in rows):
        lines = [line[:-1] for line in lines]
    return list(table(lines, right=range(4, 9)))
