"""An ext4 file system on a block device whose sectors can be made to fail. It needs root, FUSE and a loop device.

The device is a loop over one FUSE file, which this module serves when it is run as a program. So a failing read takes
the kernel's whole path: the block layer, the file system and the page cache.
"""

import contextlib
import ctypes
import errno
import fcntl
import json
import os
import struct
import subprocess
import sys
from pathlib import Path

SIZE = 32 << 20
_BLOCK = 4096
_FIBMAP = 1
_LOOKUP, _FORGET, _GETATTR, _OPEN, _READ, _WRITE, _RELEASE, _FSYNC, _FLUSH = 1, 2, 3, 14, 15, 16, 18, 20, 25
_INIT, _INTERRUPT, _BATCH_FORGET = 26, 36, 42


def is_possible():
    return os.geteuid() == 0 and all(os.access(f"/dev/{name}", os.W_OK) for name in ("fuse", "loop-control"))


class BadDisk:
    def __init__(self, folder):
        self.path = folder / "mounted"
        self._list = folder / "bad.json"
        self._bad = []
        self._list.write_text("[]")

    def fail(self, path, position):
        """From now on, the sector that holds this byte of the file cannot be read."""
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            [block] = struct.unpack("i", fcntl.ioctl(file, _FIBMAP, struct.pack("i", position // _BLOCK)))
            self._bad.append((block * _BLOCK + position % _BLOCK) // 512 * 512)
            self._list.with_suffix(".new").write_text(json.dumps(self._bad))
            self._list.with_suffix(".new").replace(self._list)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextlib.contextmanager
def bad_disk(folder):
    def run(*command):
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

    disk, served, image = BadDisk(folder), folder / "served", folder / "image"
    for path in (disk.path, served):
        path.mkdir()
    run("mkfs.ext4", "-q", "-b", str(_BLOCK), image, str(SIZE // _BLOCK))
    with contextlib.ExitStack() as undo:
        server = undo.enter_context(subprocess.Popen([sys.executable, __file__, folder], stdout=subprocess.PIPE))
        undo.callback(server.kill)
        assert server.stdout.readline()
        undo.callback(run, "umount", "--lazy", served)
        device = run("losetup", "--find", "--show", served / "disk")
        undo.callback(run, "losetup", "--detach", device)
        run("mount", device, disk.path)
        undo.callback(run, "umount", "--lazy", disk.path)
        yield disk


def _attributes(node):
    return struct.pack(
        "<6Q10I", node, SIZE, SIZE // 512, 0, 0, 0, 0, 0, 0, 0o40700 if node == 1 else 0o100600, 1, *[0] * 5
    )


def _answer(code, node, body, image, folder):
    if code == _INIT:
        return struct.pack("<4I2HI", 7, 22, 0, 1 << 5, 0, 0, 1 << 17)
    if code == _LOOKUP:
        return struct.pack("<4Q2I", 2, 0, 3600, 3600, 0, 0) + _attributes(2)
    if code == _GETATTR:
        return struct.pack("<Q2I", 3600, 0, 0) + _attributes(node)
    if code == _OPEN:
        return struct.pack("<Q2I", 0, 1, 0)  # with no cache
    if code in (_READ, _WRITE):
        _, position, size = struct.unpack_from("<2QI", body)
        if code == _WRITE:
            return struct.pack("<2I", os.pwrite(image, body[40 : 40 + size], position), 0)
        is_bad = any(position <= bad < position + size for bad in json.loads((folder / "bad.json").read_text()))
        return errno.EIO if is_bad else os.pread(image, size, position)
    return b"" if code in (_RELEASE, _FSYNC, _FLUSH) else errno.ENOSYS


def _serve(folder):
    channel, image = os.open("/dev/fuse", os.O_RDWR), os.open(folder / "image", os.O_RDWR)
    options = f"fd={channel},rootmode=40000,user_id=0,group_id=0,allow_other".encode()
    assert ctypes.CDLL(None).mount(b"bad-disk", bytes(folder / "served"), b"fuse", 0, options) == 0
    print("mounted", flush=True)
    with contextlib.suppress(OSError):
        while request := os.read(channel, 1 << 20):
            _, code, unique, node = struct.unpack_from("<2I2Q", request)
            if code not in (_FORGET, _INTERRUPT, _BATCH_FORGET):
                answer = _answer(code, node, request[40:], image, folder)
                error, data = (answer, b"") if isinstance(answer, int) else (0, answer)
                os.write(channel, struct.pack("<IiQ", 16 + len(data), -error, unique) + data)


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
