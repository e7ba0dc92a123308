"""Input past each limit is refused, by a process that has far too little memory to take it."""

import json
import re
import resource
import subprocess
import sys
import zlib

import psutil
import pytest

import tfstream
from tests.support import REPOSITORY, Daemon, wait_until
from tfstream import limits
from tfstream.limits import GIB, KIB, MIB
from tfstream.tfrecord.codec import framing, schemaless_encoder
from tfstream.wire import messages
from tfstream.wire import messages_pb2 as pb
from tfstream.wire.sockets import Connection


@pytest.fixture(scope="module")
def capped(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("capped")) as daemon:
        with tfstream.Producer(daemon.ingest, "s") as producer:
            producer.send({"x": b""})
        cap = psutil.Process(daemon.process.pid).memory_info().data + 384 * MIB
        resource.prlimit(daemon.process.pid, resource.RLIMIT_DATA, (cap, cap))
        yield daemon


def request(body=b"", stream="s", **fields):
    return messages.request_head(pb.Request(stream=stream, **fields)) + body


def hello(*fields, text=None):
    entries = [{"path": ["x"], "dtype": "uint8", **field} for field in fields]
    return request(stream="new", hello=pb.Hello(producer=bytes(16), schema=text or json.dumps({"fields": entries})))


def ask(link, message):
    link.send(message)
    return messages.parse_reply(wait_until(link.receive)[0])


def one_sample(size):
    return request((size - 4).to_bytes(4, "little") + bytes(size - 4), fields=1, append=pb.Append(count=1))


def assert_unharmed(daemon):
    with tfstream.Producer(daemon.ingest, "s", timeout=120) as producer:
        producer.send({"x": b"after"})
    assert tfstream.streams(daemon.root) == ["s"]
    assert set(tfstream.open(daemon.reader, "s").read()["x"]) == {b"", b"after"}


INGEST = {
    "fields": (limits.FIELDS, lambda: hello(*({"path": [f"f{n}"]} for n in range(limits.FIELDS + 1)))),
    "nesting": (limits.NESTING, lambda: hello({"path": ["a"] * (limits.NESTING + 1)})),
    "nested JSON": ("not a valid schema", lambda: hello(text="[" * MIB)),
    "axes": (limits.AXES, lambda: hello({"shape": [1] * (limits.AXES + 1)})),
    "key": (limits.KEY_BYTES, lambda: hello({"path": ["k" * (limits.KEY_BYTES + 1)]})),
    "schema": (limits.SCHEMA_BYTES, lambda: hello({"doc": "d" * limits.SCHEMA_BYTES})),
    "shape": (limits.SAMPLE_BYTES, lambda: hello({"shape": [limits.SAMPLE_BYTES + 1]})),
    "shape of a default": (
        limits.SAMPLE_BYTES,
        lambda: hello({"shape": [limits.SAMPLE_BYTES + 1], "default": {"shape": [], "base64": ["AA=="]}}),
    ),
    "sample": (limits.SAMPLE_BYTES, lambda: request(append=pb.Append(count=1, size=limits.SAMPLE_BYTES + 1))),
    "turn": (limits.SAMPLE_BYTES, lambda: request(ping=pb.Ping(wants=2 * GIB))),
    "samples in a message": (limits.MESSAGE_SAMPLES, lambda: request(fields=1, append=pb.Append(count=2**32 - 1))),
    "header": ("not a tfstream request", lambda: b"\xff" * 8),
}
READER = {
    "offsets": (limits.MESSAGE_SAMPLES, lambda: request(bytes(8 * limits.MESSAGE_SAMPLES + 8), take=pb.Take())),
    "position": (limits.POSITION_BYTES, lambda: request(commit=pb.Position(name="r", json="1" * MIB))),
}


@pytest.mark.parametrize("name", [*INGEST, *READER])
def test_the_daemon_refuses_a_request_past_a_limit(capped, name):
    link = Connection(capped.ingest if name in INGEST else capped.reader)
    if name in INGEST:
        assert ask(link, request(hello=pb.Hello(producer=name.encode().ljust(16)[:16]))).HasField("welcome")
    said, make = {**INGEST, **READER}[name]
    refusal = ask(link, make()).refusal
    link.close()
    assert str(said) in refusal.message and refusal.kind != pb.Refusal.RETRY
    assert_unharmed(capped)


def test_a_message_past_the_limit_only_costs_its_connection(capped):
    link = Connection(capped.ingest)
    assert ask(link, request(hello=pb.Hello(producer=b"m" * 16))).HasField("welcome")
    link.send(one_sample(limits.MESSAGE_BYTES + 1))

    def answered():
        link.send(request(ping=pb.Ping()))
        return link.receive()

    assert messages.parse_reply(wait_until(answered)[0]).refusal.message == "a new Hello"
    link.close()
    assert_unharmed(capped)


_LOAD_CAPPED = """
import resource, sys, psutil, tfstream
cap = psutil.Process().memory_info().data + (1536 << 20)
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
for path in sys.argv[1:]:
    try:
        tfstream.tfrecord.load(path, {"x": tfstream.Field("uint8", (None,), encoding="zlib")})
    except tfstream.Error as error:
        print(error)
"""


def test_a_file_cannot_make_its_reader_take_more_memory_than_the_limits(tmp_path):
    deflater = zlib.compressobj()
    start, more = (deflater.compress(bytes(4 * MIB)) + deflater.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    contents = {
        "inflating": framing.frame(schemaless_encoder.example({"x": start + more * 1024})),
        "long": framing.head(limits.RECORD_BYTES + 1),
        "short": framing.head(limits.RECORD_BYTES),
    }
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    command = [sys.executable, "-c", _LOAD_CAPPED, *(str(tmp_path / name) for name in contents)]
    inflating, long, short = subprocess.check_output(command, text=True, timeout=240).splitlines()
    assert str(limits.INFLATED_BYTES) in inflating and str(limits.RECORD_BYTES) in long and "cut short" in short


def test_the_docs_state_every_limit():
    page, units = (REPOSITORY / "docs/limits.md").read_text(), {"": 1, "KiB": KIB, "MiB": MIB, "GiB": GIB}
    rows = re.findall(r"(?m)^\| `([A-Z_]+)` \| ([\d,]+) ?(\w*)( - 1)? \|", page)
    stated = {name: int(number.replace(",", "")) * units[unit] - bool(less) for name, number, unit, less in rows}
    assert stated == {name: value for name, value in vars(limits).items() if name.isupper() and name[1:] != "IB"}
