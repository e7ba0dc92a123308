"""Targets of the fuzzer beside those of the log itself. `targets` says what each method gives."""

import contextlib
import fcntl
import gzip
import itertools
import json
import queue
import shutil

import numpy as np

import tfstream
from tests.faults.simdisk import UnsyncedDisk
from tests.faults.targets import accepted, request_of
from tfstream import Field, Producer, Reader, tfrecord
from tfstream.cli.data import ls_producers
from tfstream.client.transport.manage import manage
from tfstream.client.weights import layout
from tfstream.daemon.annotator import Annotator
from tfstream.objects.bucket import Bucket
from tfstream.schema.packer import Packer
from tfstream.schema.schema import Schema
from tfstream.store.archive import positions
from tfstream.store.format import shard_files
from tfstream.store.format.layout import COLUMNS, StreamFolder
from tfstream.store.fs import archive_notes, mailbox
from tfstream.store.policy import TREE_FIELD, Policy
from tfstream.store.read.root_source import RootSource
from tfstream.store.write.registry import LogRegistry
from tfstream.tfrecord.codec import framing
from tfstream.tfrecord.codec.encoder import Encoder
from tfstream.tfrecord.io import other_formats
from tfstream.wire import effects, messages
from tfstream.wire import messages_pb2 as pb
from tfstream.wire.ingest_server import Intake
from tfstream.wire.manager import Manager
from tfstream.wire.roster import Roster


def _text(chunks):
    return b"".join(chunks).decode(errors="surrogateescape")  # as Python gives a command's arguments


def _two(chunks):
    return [*chunks, b"", b""][:2]


class FeatureTargets:
    def __init__(self, folder):
        self._top, self._root = folder, folder / "root"
        self._folder, self._disk = StreamFolder(self._root, "s"), UnsyncedDisk()

    def _fill(self, width=8):
        """Makes a sealed stream of three episodes. Returns its state."""
        n = np.arange(12)
        steps = {"episode_id": n // 4, "step": n % 4, "is_last": n % 4 == 3, "reward": n / 2}
        with Producer(self._root, "s") as producer:
            producer.send_batch({**steps, "task": ["é", "b"] * 6, "x": np.ones((12, width), np.uint8)})
        manage(self._root, "s", pb.Manage(seal=pb.Empty()))
        shutil.copytree(self._root, self._top / "original")
        with contextlib.closing(RootSource(self._root, "s")) as source:
            return source.refresh()

    def _reset(self):
        shutil.rmtree(self._root)
        shutil.copytree(self._top / "original", self._root)

    def _select(self, where):
        with tfstream.open(self._root, "s") as stream:
            return stream.read(where=where, fields=["step"])

    def condition(self):
        self._fill()
        stream = tfstream.open(self._root, "s")
        stream.annotate(1, success=True, score=0.5, note="a")
        seeds = [
            "step >= 1 and not is_last or task in ['b', 'é']",
            "0 < reward * 2 - step / 3 <= 7.5 and step % 2 != 1",
            "episode.success and episode.score > -1 and episode.note == 'a'",
            "episode.length == 4 and episode.total_reward // 1 > 0 and episode.id not in (0, 2) and episode.hash < 0.9",
        ]

        def target(chunks):
            accepted(lambda: stream.episodes(_text(chunks)))
            return accepted(lambda: stream.read(where=_text(chunks), fields=["step"]))

        return [[seed.encode()] for seed in seeds], target

    def columns(self):
        """A column file's directory, under a sound CRC, and its values."""
        self._fill(24 << 10)  # a small shard gets no column file
        path, summary = self._folder.file(0, COLUMNS), shard_files.read_summary(self._folder, 0)
        data = path.read_bytes()
        magic, directory = data[:8], bytes(framing.payload_at(memoryview(data), 8))

        def target(chunks):
            directory, values = _two(chunks)
            path.unlink()
            path.write_bytes(magic + framing.frame(directory) + values)
            sound = shard_files.sound_columns(self._folder, summary) is not None
            return accepted(lambda: self._select("reward > 1 and task == 'b'")) and sound

        return [[directory, data[len(magic) + len(directory) + framing.OVERHEAD :]]], target

    def annotation(self):
        """A request and its values. Every reader must understand what the daemon has taken."""
        state, runs, annotator = self._fill(), itertools.count(), None
        logs = LogRegistry(self._root, lambda name: Policy(min_free=0), lambda log: None, disk=self._disk)

        def annotate(head, values):
            request = messages.parse_request(head)[0]
            request.stream = "s"
            request.annotate.values.append(values.decode(errors="replace"))
            annotator.answer("", request, state)

        def target(chunks):
            nonlocal annotator
            if next(runs) % 20 == 0:
                self._reset()
                annotator = Annotator(logs, lambda user, stream: None, self._disk)
            head, values = _two(chunks)
            taken = accepted(lambda: annotate(head.replace(b"w" * 16, np.random.bytes(16)), values))
            with tfstream.open(self._root, "s") as stream:
                assert len(stream.episodes()) == 3
            return accepted(lambda: self._select("episode.a > 0 or episode.b == 'é' or episode.c")) and taken

        head = request_of(annotate=pb.Annotate(writer=b"w" * 16, episodes=[1]))
        return [[head, '{"a":1,"b":"é","c":true}'.encode()], [head, b'{"a":-0.5,"b":null}']], target

    def weights(self):
        """The description of a tree, against a sound record."""
        nodes, arrays = layout.flatten({"w": np.ones((2, 3), "f4"), "more": [1.5, ("a", None)], 3: np.int8(1)})
        schema = layout.schema_for(nodes)
        packer = Packer(schema)
        row = packer.flat_row(dict(zip(schema.fields, [*arrays.values(), np.empty(0, "u1")], strict=True)))
        record = Encoder(schema).encode(packer.layout.collect([row]))

        def receive(doc):
            fields = {**schema.fields, TREE_FIELD: Field("uint8", (0,), encoding="raw", doc=doc)}
            found = layout.Layout(Schema([(tuple(key.split("/")), f) for key, f in fields.items()]), "s")
            accepted(lambda: found.check(nodes))
            with contextlib.suppress(framing.BadRecord):  # which a subscriber reports as damage
                return found.build(found.copy(found.locate(record)))
            raise tfstream.CorruptionError

        doc = schema.fields[TREE_FIELD].doc
        seeds = [doc, doc.replace('"dict",null', '"OrderedDict",{"":{"version":1}}')]
        seeds.append(doc.replace('"dict",null', '"namedtuple",["m","N"]'))
        return [[seed.encode()] for seed in seeds], lambda chunks: accepted(lambda: receive(_text(chunks)))

    def manage(self):
        """Requests in a root's mailbox, to a real writer. Each chunk is left there framed, and also as it is."""
        token, jobs = self._fill().identity + (12).to_bytes(8, "little") + bytes(8), queue.SimpleQueue()
        actions = {"trim_offset": 12}, {"trim_time": 1 << 62}, {"remove": pb.Empty()}
        seeds = [
            [request_of(manage=pb.Manage(**action, **step)) for step in ({"dry_run": True}, {"token": token})]
            for action in actions
        ]
        seeds.append([request_of(manage=pb.Manage(**{action: pb.Empty()})) for action in ("seal", "repair")])

        def post(manager, content):
            with open(self._root / ".requests" / "@letter", "w+b", buffering=0) as file:
                fcntl.flock(file, fcntl.LOCK_SH)
                file.write(content)
                for letter in mailbox.take(self._root, mailbox.DAEMON):
                    manager._open(letter)
                while not manager.idle:
                    jobs.get(timeout=60)()
                file.seek(len(content) + 1)
                return messages.parse_reply(bytes(framing.payload_at(memoryview(file.read()), 0) or b""))

        def target(chunks):
            self._reset()
            (self._root / ".requests").mkdir(exist_ok=True)
            logs = LogRegistry(self._root, lambda name: Policy(min_free=0), lambda log: None, disk=self._disk)
            intake = Intake(logs, lambda peer, reply: None)
            manager = Manager(logs, lambda: intake, jobs.put)
            replies = [post(manager, content) for chunk in chunks[:3] for content in (chunk, framing.frame(chunk))]
            assert logs.close(60)
            assert not any(" failed: " in reply.refusal.message for reply in replies), replies
            return not any(reply.HasField("refusal") for reply in replies)

        return seeds, target

    def names(self):
        """What a producer says of itself, all the way to the operator's terminal."""

        def show(message):
            roster, hello = Roster(), messages.parse_request(message)[0].hello
            roster.join(b"peer", "", "s", bytes(16), hello, 1.0)
            page = roster.page(pb.Request(producers=0), 2.0, lambda stream: True, str)
            statuses = messages.parse_reply(page.SerializeToString()).producers
            lines = ls_producers.producer_lines(list(map(ls_producers._row, statuses)), "root", keyed=False)
            assert all(len(line) < 4096 and not set(line) & set("\x1b\n\r\0\x9b") for line in lines), lines

        hello = pb.Hello(producer=bytes(16), name="arm é\t7", process="host:12", made=3, sporadic=True)
        return [[request_of(hello=hello)]], lambda chunks: accepted(lambda: show(b"".join(chunks)))

    def notes(self):
        """A root's notes about its archive, which is never contacted here."""
        identity = self._fill().identity
        archive_notes.note_store(self._root, archive_notes.Store("file:///archive"), self._disk)
        progress = archive_notes.Progress("file:///archive", identity.hex(), 4, {"a": "1 b"})
        archive_notes.note_progress(self._folder, progress, self._disk)
        paths = sorted((self._root / ".archive").iterdir())

        def target(chunks):
            for path, content in zip(paths, _two(chunks), strict=True):
                path.write_bytes(content)
            return accepted(
                lambda: archive_notes.noted_identity(self._folder),
                lambda: effects.of_removal(self._folder, identity, None),
                lambda: effects.of_trim(self._folder, pb.Manage(trim_offset=12), 12, None),
            )

        return [[path.read_bytes() for path in paths]], target

    def positions(self):
        """Named readers' positions as an archive keeps them, and then as a reader and a trim find them."""
        identity, seeds = self._fill().identity, []
        kinds = {}, {"shuffle": 1}, {"where": "step > 0", "window": 2}
        for options in kinds:
            with Reader(self._root, "s", batch_size=2, follow=False, **options) as reader:
                seeds.append([json.dumps({"offset": 2, "position": next(reader).position}).encode()])
        objects, stored = Bucket(f"file://{self._top}/archive"), self._top / "archive/s/readers/.root"
        stored.parent.mkdir(parents=True)

        def read(options):
            with Reader(self._root, "s", name="r", batch_size=2, follow=False, timeout=1, **options) as reader:
                next(reader, None)

        def target(chunks):
            content = b"".join(chunks)
            for data in (content, json.dumps({"r": content.decode("latin-1")}).encode()):
                shutil.rmtree(self._folder.readers, ignore_errors=True)
                stored.write_bytes(data)
                accepted(lambda: positions.download(objects, self._folder, self._disk))
            accepted(lambda: effects.of_removal(self._folder, identity, None))
            return any(accepted(lambda: read(options)) for options in kinds)  # noqa: B023

        return seeds, target

    def other_formats(self):
        """A file that is no TFRecord file. A valid one is given a name."""
        starts = (
            b"\x93NUMPY\1\0",
            b"PK\3\4" + bytes(26) + b"a.npy",
            b"PAR1",
            b"a,b\n1,2\n",
            b'{"a": 1}\n',
            b"\x89PNG\r\n",
        )
        (folder := self._top / "files").mkdir()

        def target(chunks):
            (path := folder / "a.csv").write_bytes(b"".join(chunks))
            other_formats.about_folder(str(folder), [path.name])
            accepted(lambda: list(tfrecord.read(path)))
            return not accepted(lambda: other_formats.refuse(str(path)))

        return [[start] for start in (*starts, gzip.compress(starts[3], mtime=0))], target
