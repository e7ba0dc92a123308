"""What the fuzzer calls. Each method gives valid inputs, and a function that says whether an input was accepted."""

import contextlib
import functools
import gzip
import itertools
import queue
import shutil

import numpy as np
from crc32c import crc32c

import tfstream
from tests.faults.simdisk import UnsyncedDisk, restore
from tests.filming import frame
from tfstream import Field, tfrecord
from tfstream.daemon.readers.read_requests import Serving, answer
from tfstream.daemon.readers.reply_budget import ReplyBudget
from tfstream.schema import json_form
from tfstream.schema.packer import Packer
from tfstream.schema.schema import Schema
from tfstream.schema.video import stored
from tfstream.schema.video.codec import ChainDecoder, ChainEncoder
from tfstream.store.archive.tiered_source import TieredSource
from tfstream.store.format import shard_files
from tfstream.store.format.layout import JOURNAL, OPEN, StreamFolder
from tfstream.store.policy import Policy
from tfstream.store.read.root_source import RootSource
from tfstream.store.write.registry import LogRegistry
from tfstream.store.write.sequencer import Sequencer
from tfstream.store.write.shard_writer import Piece, ShardWriter
from tfstream.tfrecord.codec import framing, schemaless_encoder
from tfstream.tfrecord.codec.decoder import Decoder
from tfstream.tfrecord.codec.encoder import Encoder
from tfstream.wire import messages
from tfstream.wire import messages_pb2 as pb
from tfstream.wire.ingest_client import Outbox
from tfstream.wire.ingest_server import Intake

_FIXED = {"episode_id": Field("int64"), "step": Field("int32"), "x": Field("float32", (2,)), "is_last": Field("bool")}
_VARYING = {
    "words": Field(str, (None,)),
    "grid": Field("uint8", (None, None)),
    "packed": Field("int16", (None,), encoding="zlib"),
    "tensor": Field("float64", (2,), encoding="tensor"),
    "late": Field("float16", (2,), default=1),
}
_SAMPLE = {
    "episode_id": 5,
    "step": 1,
    "x": [1, 2],
    "is_last": False,
    "words": ["a", "é"],
    "grid": [[1, 2], [3, 4]],
    "packed": [7] * 9,
    "tensor": [0.5, 2],
    "late": [3, 4],
}
_SCHEMAS = Schema.of(_FIXED), Schema.of({**_FIXED, **_VARYING})


def _rows(schema, count):
    packer = Packer(schema)
    return packer.layout.collect([packer.row({key: _SAMPLE[key] for key in schema.fields})] * count)


def _records(schema, count):
    return Encoder(schema).encode(_rows(schema, count))


def _framed(chunks):
    return b"".join(map(framing.frame, chunks))


def accepted(*attempts):
    """Tries each. True if none was refused."""
    count = 0
    for attempt in attempts:
        with contextlib.suppress(tfstream.Error):
            attempt()
            count += 1
    return count == len(attempts)


def request_of(body=b"", **fields):
    return messages.request_head(pb.Request(**{"stream": "s", **fields})) + bytes(body)


class Targets:
    def __init__(self, folder):
        self._top = folder / "files"
        self._top.mkdir()

    def request(self):
        """Both of the daemon's sockets, over a real store. Each input comes from a producer that has just greeted."""
        schema, ids, news, replies = _SCHEMAS[1], itertools.count(), queue.SimpleQueue(), []
        text, logs, intake = json_form.dumps(schema), None, None
        grown = json_form.dumps(Schema.of({**schema.nested(), "more": Field(bytes, default=b"x")}))
        seeds = [
            [request_of(_rows(schema, 2).data, fields=len(schema), append=pb.Append(count=2))],
            [request_of(_rows(schema.prefix(8), 1).data, fields=8, append=pb.Append(number=3, skipped=3, count=1))],
            [request_of(hello=pb.Hello(producer=b"p" * 16, schema=grown)), request_of(ping=pb.Ping(dropped=1))],
            [request_of(read=pb.Read(stop=9, keys=["x"])), request_of(steps=pb.Range(stop=9)), request_of(locate=1)],
            [request_of(bytes(16), take=pb.Take()), request_of(shards=0), request_of(watch=pb.Watch(until=1))],
            [request_of(commit=pb.Position(name="r", json="{}")), request_of(positions=pb.Empty())],
        ]

        def only_s(user, stream):
            if stream != "s":
                raise tfstream.RefusedError("each stream would cost a folder")

        def ingest(message):
            intake.handle(b"peer", message)
            intake.submit()
            log = logs.get("s")
            while log.buffered_bytes or intake._questions:
                intake.changed(news.get(timeout=60))
            assert log.error is None and not log.failure, log.error or log.failure

        def read(message):
            request, kind, body = messages.parse_request(message)
            if kind not in messages.INGEST_KINDS and kind not in ("list", "producers"):
                history = TieredSource(RootSource(self._top, "s", mapped=False), None, patient=False)
                answer(history, request, kind, body, 1 << 16, Serving(ReplyBudget()))[0].SerializeToString()

        def target(chunks):
            nonlocal logs, intake
            number = next(ids)
            fresh = number % 100 == 0 or logs.get("s").state.finished
            if fresh:
                if logs is not None:
                    logs.close()
                    shutil.rmtree(self._top / "s")
                logs = LogRegistry(
                    self._top, lambda name: Policy(shard_bytes=4096, min_free=0), news.put, disk=UnsyncedDisk()
                )
                intake = Intake(logs, lambda peer, reply: replies.append(messages.parse_reply(reply)), permit=only_s)
            ingest(request_of(hello=pb.Hello(producer=number.to_bytes(16, "big"), schema=text if fresh else "")))
            if fresh:
                ingest(request_of(_rows(schema, 1).data, fields=len(schema), append=pb.Append(count=1)))
            replies.clear()
            taken = True
            for message in chunks:
                ingest(message)
                taken &= accepted(lambda: read(message))  # noqa: B023
            refusals = [reply.refusal.message for reply in replies if reply.HasField("refusal")]
            return taken and all("ingest socket" in refusal for refusal in refusals)

        return seeds, target

    def reply(self):
        schema = _SCHEMAS[0]
        state = pb.State(identity=bytes(16), schema=json_form.dumps(schema), end=4)
        records = _records(schema, 2)
        welcome = pb.Reply(id=1, state=state, welcome=pb.Welcome(expected=1), ack=pb.Ack(window=99))
        refusal = pb.Reply(refusal=pb.Refusal(kind=pb.Refusal.RETRY, message="room"))
        block = pb.Reply(block=pb.Block(count=2, sizes=records.sizes.astype("<u4").tobytes()))
        seeds = [
            [each.SerializeToString() for each in (welcome, pb.Reply(ack=pb.Ack(durable=2, end=6)), refusal)],
            [block.SerializeToString()],
        ]

        def target(chunks):
            outbox = Outbox("s", bytes(16))
            outbox.add([b"rows"], 2, 1)

            def receive():
                for now, chunk in enumerate(chunks):
                    outbox.due(now)
                    outbox.receive(chunk, now)
                    if (reply := messages.parse_reply(chunk)).HasField("block"):
                        Decoder(schema).decode(messages.records_of(reply.block, records.data.data))
                outbox.due(99)

            return accepted(receive)

        return seeds, target

    def journal(self):
        """Readers and recovery, on a journal whose records have sound CRCs."""
        folder, disk, schema = StreamFolder(self._top, "s"), UnsyncedDisk(), _SCHEMAS[0]
        disk.make_folder(folder.path)
        writer = ShardWriter(folder, disk, lambda first: None)
        writer.set_schema(schema)
        for number in (0, 2):
            writer.append([Piece(_records(schema, 2), [((bytes(16), False), number, 2)], bytes(34))], 1 << 20)
        writer.rotate()
        writer.close()
        whole, shard = list(tfrecord.records(folder.file(0, JOURNAL))), folder.file(0, OPEN).read_bytes()

        def read():
            with contextlib.closing(RootSource(self._top, "s")) as view:
                view.read(0, 9), view.steps(0, 9), view.take(np.array([3, 0])), view.offset_at(1), view.shards()

        def target(chunks):
            files = ("s", None), (f"s/{0:020d}{JOURNAL}", _framed(chunks)), (f"s/{0:020d}{OPEN}", shard)
            restore(files, self._top)
            accepted(lambda: shard_files.read_summary(folder, 0))
            return accepted(read, lambda: ShardWriter(folder, disk, lambda first: None).close(), read)

        return [whole, whole[:-1]], target

    def records(self):
        """Files, with no schema and with one. A first chunk of one byte picks the schema; any other is a raw file."""
        path = self._top / "data.tfrecord"
        seeds = [[bytes([n]), *map(bytes, _records(schema, 2).payloads())] for n, schema in enumerate(_SCHEMAS)]
        seeds.append([b"\2", schemaless_encoder.sequence_example({"a": [1]}, {"b": [[0.5], [1.5]]})])
        seeds += [[data] for plain in [_framed(seeds[0][1:])] for data in (plain, gzip.compress(plain, mtime=0))]

        def target(chunks):
            if not chunks or len(chunks[0]) != 1:
                path.write_bytes(b"".join(chunks))
                return accepted(lambda: list(tfrecord.read(path)), lambda: tfrecord.File(path)[:])
            # Enough records of one size for the decoder to learn their layout.
            path.write_bytes(_framed(chunks[1:2] * 60 + chunks[2:]))
            if chunks[0][0] % 3 == 2:
                return accepted(lambda: list(tfrecord.read_sequences(path)))
            schema = _SCHEMAS[chunks[0][0] % 3]
            return accepted(
                lambda: tfrecord.load(path, schema.nested()),
                lambda: Decoder(schema).rows(framing.frame_all(chunks[1:])),
                lambda: list(tfrecord.read(path)),
            )

        return seeds, target

    def index(self):
        """Whatever the index says, a record that comes out is the right one."""
        path, index = self._top / "data.tfrecord", self._top / "index"
        payloads = [b"x" * size for size in range(1, 30)]
        path.write_bytes(_framed(payloads))
        sizes = [len(payload) + framing.OVERHEAD for payload in payloads]
        text = "".join(f"{sum(sizes[:n])} {size}\n" for n, size in enumerate(sizes)).encode()

        def read():
            file = tfrecord.File(path, index=index)
            assert [file.record(n) for n in range(len(file))] == payloads

        def target(chunks):
            index.write_bytes(b"".join(chunks))
            return accepted(read)

        return [[text], [text.replace(b"\n", b"\r\n")]], target

    def schema(self):
        """All that a daemon does with a schema before it stores it."""

        def adopt(text):
            schema = json_form.loads(text)
            Sequencer(schema)
            assert json_form.dumps(json_form.loads(json_form.dumps(schema))) == json_form.dumps(schema)

        nested = Schema.of({"a": (Field("int8", labels=["x", "y"], doc="d"), {"b": Field(str, default="é")})})
        seeds = [[json_form.dumps(schema).encode()] for schema in (*_SCHEMAS, nested)]
        return seeds, lambda chunks: accepted(lambda: adopt(b"".join(chunks)))

    def video(self):
        """A chain's packets, under sound headers. Each chunk is also parsed as a whole stored value."""
        field = Field("uint8", (17, 34, 3), encoding="h264")
        encoder, decoder = ChainEncoder(field), ChainDecoder(field)
        values = [encoder.encode(frame(0, step, shape=field.shape)) for step in range(3)]

        def decode(packets):
            for back, packet in enumerate(packets):
                assert decoder.decode(stored.build(stored.Header(1, back), packet)).shape == field.shape

        def target(chunks):
            for chunk in chunks:
                body = crc32c(chunk).to_bytes(4, "little") + chunk
                accepted(functools.partial(stored.parse, chunk), functools.partial(decoder.advance, body))
            return accepted(lambda: decode(chunks))

        return [[bytes(stored.parse(value)[1]) for value in values]], target
