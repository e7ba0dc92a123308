"""What the machine can do at all: the disk with `write` and `fdatasync`, and ZeroMQ over loopback."""

from __future__ import annotations

import os
import struct
import sys
from collections.abc import Iterator

import numpy as np
import zmq

from benchmarks.systems import Columns, Packing, System, free_port
from tfstream.tfrecord.codec import framing

_MIB = 1 << 20
_SYNC_BYTES = 16 * _MIB
_SINK = """
import sys, zmq
socket = zmq.Context().socket(zmq.ROUTER)
socket.bind(sys.argv[1])
while True:
    peer, message = socket.recv_multipart(copy=False)
    if not len(message):
        socket.send_multipart([peer, b""])
"""
_SERVER = """
import mmap, struct, sys, zmq
socket = zmq.Context().socket(zmq.ROUTER)
socket.bind(sys.argv[1])
with open(sys.argv[2], "rb") as file:
    records = memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
while True:
    peer, request = socket.recv_multipart()
    start, size = struct.unpack("<qq", request)
    socket.send_multipart([peer, records[start : start + size]], copy=False)
"""
_IN_FLIGHT = 3


def _blocks(system: System) -> list[bytes]:
    data = b"".join(map(Packing(system.workload).pack, system.samples))
    return [data[start : start + _MIB] for start in range(0, len(data), _MIB)]


class Disk(System):
    """Appends the samples' bare bytes in blocks of 1 MiB, and syncs every 16 MiB."""

    durable = True

    def write(self, how: str, rounds: Iterator[int]) -> None:
        blocks, unsynced = _blocks(self), 0
        with open(self.folder / "bench", "wb", buffering=0) as file:
            for _ in rounds:
                for block in blocks:
                    unsynced += file.write(block)
                    if unsynced >= _SYNC_BYTES:
                        os.fdatasync(file.fileno())
                        unsynced = 0
            os.fdatasync(file.fileno())


class ZeroMQ(System):
    """Sends the same blocks to a process that drops them. Reads framed records in a plain loop."""

    _address = ""

    def write(self, how: str, rounds: Iterator[int]) -> None:
        port, blocks = free_port(), _blocks(self)
        self.start([sys.executable, "-c", _SINK, f"tcp://127.0.0.1:{port}"], port)
        with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
            socket.sndhwm = 16
            socket.connect(f"tcp://127.0.0.1:{port}")
            for _ in rounds:
                for block in blocks:
                    socket.send(block, copy=False)
            socket.send(b"")
            socket.recv()

    def read(self, how: str) -> Iterator[Columns]:
        """Keeps three requests of 1 MiB in flight to a process that has mapped the file. Checks and copies all."""
        packing = Packing(self.workload)
        size = packing.dtype.itemsize + framing.OVERHEAD
        if not self._address:
            one_round = framing.frame_all(list(map(packing.pack, self.samples))).data
            with open(self.folder / "records", "wb") as file:
                file.writelines(one_round for _ in range(self.count // self.size))
            self.close()
            self._address = f"tcp://127.0.0.1:{(port := free_port())}"
            self.start([sys.executable, "-c", _SERVER, self._address, self.folder / "records"], port)
        block = _MIB // size * size
        starts = range(0, self.count * size, block)
        with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
            socket.connect(self._address)
            for number in range(-_IN_FLIGHT, len(starts)):
                data = socket.recv(copy=False).buffer if number >= 0 else None
                if number + _IN_FLIGHT < len(starts):
                    socket.send(struct.pack("<qq", starts[number + _IN_FLIGHT], block))
                if data is not None:
                    assert all(framing.payload_at(data, start) is not None for start in range(0, len(data), size))
                    table = np.ndarray(len(data) // size, packing.dtype, data, framing.HEAD.size, (size,))
                    yield {key: table[key].copy() for key in packing.dtype.names}
