"""A disk that promises no more than POSIX does. Real files play the page cache, and a model keeps what is durable.

- A write or a cut is durable once its file is synced. Until then a power cut keeps any subset of its sectors, and
  leaves zeros or noise where a file grew without them.
- A new name, a rename or an unlink is durable once its folder is synced. Until then each survives or not by itself.
- A sync that fails drops any subset of the file's changes for good, while reads go on showing them.
"""

import errno
import os
import sys
from pathlib import Path

from tfstream.store.fs.disk import Disk

SECTOR = 32  # far below a real one, so that even the smallest entry can tear


class Crash(BaseException):
    """The process has died: nothing may handle this."""


class UnsyncedDisk(Disk):
    """For files whose durability is not in question."""

    def sync(self, fd):
        pass

    def sync_folder(self, path):
        pass


class _File:
    def __init__(self, data=b""):
        self.durable = data
        self.pending = []  # (position, bytes) for a write, (size, None) for a cut

    def after(self, keep, rng):
        data = bytearray(self.durable)
        for position, piece in self.pending:
            if piece is None:
                if keep():
                    del data[position:]
            elif keep():
                data += bytes(max(0, position - len(data)))
                data[position : position + len(piece)] = piece
            elif keep() and (grown := position + len(piece) - len(data)) > 0:
                data += rng.choice((bytes, rng.randbytes))(grown)
        return bytes(data)


class _Folder:
    def __init__(self):
        self.durable = {}
        self.pending = []  # (the name that goes, the name that comes, its file)

    def after(self, keep, rng):
        names = dict(self.durable)
        for old, new, node in self.pending:
            if keep():
                names.pop(old, None)
                if new is not None:
                    names[new] = node
        return names


def _always():
    return True


class SimDisk(Disk):
    """All under the folder `top` is taken to be durable at first.

    `before(operation)` is called ahead of each change, and may raise `Crash` or `OSError`. A call that comes from the
    source line `skipped` has no effect, which is how a sync is taken out. It still counts, so faults keep their places.
    """

    def __init__(self, top, rng, before=lambda operation: None, skipped=None):
        self.top, self._rng, self.before, self._skipped = top, rng, before, skipped
        self._nodes, self._open = {}, {}
        self._adopt(top)

    def _adopt(self, path):
        node = self._nodes[path] = _Folder() if path.is_dir() else _File(path.read_bytes())
        if isinstance(node, _Folder):
            node.durable = {child.name: self._adopt(child) for child in sorted(path.iterdir())}
        return node

    def image(self, share):
        """What a power cut would leave, if that share of the unsynced changes survives: a path for each file."""

        def walk(path, node):
            content = node.after(lambda: self._rng.random() < share, self._rng)
            if isinstance(node, _File):
                yield path, content
            else:
                yield path, None
                for name, child in sorted(content.items()):
                    yield from walk(f"{path}/{name}", child)

        return tuple(walk(".", self._nodes[self.top]))

    def close_all(self):
        for fd in list(self._open):
            self.close(fd)

    def open(self, path, *, fresh=False):
        if fresh:
            self.before("create")
        fd = super().open(path, fresh=fresh)
        if path not in self._nodes:
            self._link(None, path, _File())
        elif fresh:
            self._nodes[path].pending.append((0, None))
        self._open[fd] = self._nodes[path]
        return fd

    def close(self, fd):
        del self._open[fd]
        super().close(fd)

    def write(self, fd, position, buffers):
        data = b"" if self._is_skipped() else b"".join(buffers)
        try:
            self.before("write")
        except (OSError, Crash):
            data = data[: self._rng.randrange(len(data) + 1)]
            raise
        finally:
            super().write(fd, position, [data])
            for start in range(-(position % SECTOR), len(data), SECTOR) if data else ():
                self._open[fd].pending.append((position + max(0, start), data[max(0, start) : start + SECTOR]))

    def truncate(self, fd, size):
        self.before("truncate")
        super().truncate(fd, size)
        self._open[fd].pending.append((size, None))

    def sync(self, fd):
        self._sync(self._open[fd])

    def sync_folder(self, path):
        if path in self._nodes:
            self._sync(self._nodes[path])

    def fsync(self, fd):
        """Stands in for `os.fsync`, which the readers of a root call."""
        node = self._nodes.get(Path(os.readlink(f"/proc/self/fd/{fd}")))
        if node is not None and not self._is_skipped():
            node.durable, node.pending = node.after(_always, self._rng), []

    def _sync(self, node):
        try:
            self.before("sync" if isinstance(node, _File) else "sync folder")
        except OSError:
            if isinstance(node, _File):
                share = self._rng.choice((0, 0.5))
                node.durable, node.pending = node.after(lambda: self._rng.random() < share, self._rng), []
            raise
        if not self._is_skipped():
            node.durable, node.pending = node.after(_always, self._rng), []

    def mkdir(self, path, inherit):
        self.before("mkdir")
        super().mkdir(path, inherit)
        if path not in self._nodes:
            self._link(None, path, _Folder())

    def rename(self, old, new):
        self.before("rename")
        super().rename(old, new)
        if isinstance(self._nodes[old], _Folder):
            for path in [path for path in self._nodes if old in path.parents]:
                self._nodes[new / path.relative_to(old)] = self._nodes.pop(path)
        self._link(old.name, new, self._nodes.pop(old))

    def unlink(self, path):
        self.before("unlink")
        super().unlink(path)
        self._forget(path)

    def rmdir(self, path):
        self.before("rmdir")
        super().rmdir(path)
        self._forget(path)

    def _forget(self, path):
        if self._nodes.pop(path, None) is not None:
            self._nodes[path.parent].pending.append((path.name, None, None))

    def free(self, path):
        return 1 << 40

    def _link(self, old_name, path, node):
        self._nodes[path] = node
        self._nodes[path.parent].pending.append((old_name, path.name, node))

    def _is_skipped(self):
        frame = sys._getframe() if self._skipped else None
        while frame is not None and (frame.f_code.co_filename, frame.f_lineno) != self._skipped:
            frame = frame.f_back
        return frame is not None


def failure(operation):
    code = errno.EIO if operation.startswith("sync") else errno.ENOSPC
    return OSError(code, os.strerror(code))


def restore(image, top):
    """Makes the folder `top` hold the image and nothing else."""
    for folder, names, files in os.walk(top, topdown=False):
        for name in files:
            os.unlink(f"{folder}/{name}")
        for name in names:
            os.rmdir(f"{folder}/{name}")
    for path, content in image:
        if content is None:
            os.makedirs(f"{top}/{path}", exist_ok=True)
        else:
            with open(f"{top}/{path}", "xb", buffering=0) as file:
                file.write(content)
