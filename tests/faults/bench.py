"""The writer's side of the protocol over a real store, with producers that need no socket."""

import os
import queue

import numpy as np

import tfstream
from tests.faults.simdisk import UnsyncedDisk
from tests.support import wait_until
from tfstream import Field, Producer
from tfstream.schema.schema import Schema
from tfstream.store.format.layout import StreamFolder
from tfstream.store.policy import Policy
from tfstream.store.write.registry import LogRegistry
from tfstream.wire import messages
from tfstream.wire.ingest_client import Outbox
from tfstream.wire.ingest_server import Intake

SCHEMA = Schema.of({"x": Field("int64")})


class Bench:
    """An intake, and producers that are wired straight to it."""

    def __init__(self, root, disk=None, **policy):
        self._news, self._outboxes, self.now = queue.SimpleQueue(), {}, 0.0
        self.logs = LogRegistry(
            root, lambda name: Policy(min_free=0, **policy), self._news.put, disk=disk or UnsyncedDisk()
        )
        self.intake = Intake(self.logs, self._reply)
        self.replies, self.deaf = [], False

    def _reply(self, peer, data):
        self.replies.append(messages.parse_reply(data))
        if peer in self._outboxes and not self.deaf:
            self._outboxes[peer].receive(data, self.now)

    def producer(self, stream="s", forwarder=False):
        outbox = Outbox(stream, os.urandom(16), forwarder=forwarder)
        outbox.propose(SCHEMA)
        self.until(outbox, lambda: outbox.ready)
        return outbox

    def send(self, outbox, *values):
        outbox.add([np.array(values, "<i8").tobytes()], len(values), 1)
        self.until(outbox, lambda: not outbox.bytes)

    def until(self, outbox, done):
        peer = str(id(outbox)).encode()
        self._outboxes[peer] = outbox

        def turn():
            self.now += 1
            for message in outbox.due(self.now):
                self.intake.handle(peer, message)
            self.intake.submit()
            while not self._news.empty():
                self.intake.changed(self._news.get())
            if outbox.error is not None:
                raise outbox.error
            return done()

        wait_until(turn)


def write_shards(root, count):
    with Producer(root, "s", shard_bytes=1) as producer:
        producer.send_batch({"x": np.arange(count)})
    return StreamFolder(root, "s")


def values(root):
    return tfstream.open(root, "s").read()["x"].tolist()
