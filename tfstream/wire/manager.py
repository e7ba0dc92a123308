"""Answers `Manage` requests: seal, trim, remove and repair. The daemon has a manager, and so has each writer of a root.

A request runs on a thread of its own, one at a time for each stream, so the ingest thread never waits for the disk.
A request for a stream that another process writes is passed on to that process, through the root's mailbox.

A deletion takes two requests. The dry run says what would go, and gives a token. The token names the stream by its
identity and bounds the offsets, so that the second request deletes only what was shown, however late or often it comes.
"""

from __future__ import annotations

import contextlib
import os
import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from tfstream.errors import Busy, CorruptionError, Error, RefusedError, StorageError
from tfstream.store.format.layout import ANNOTATIONS, NO_DESCRIPTOR, StreamFolder, check_name, root_lock, storage_error
from tfstream.store.fs import archive_notes, lock, mailbox
from tfstream.store.write import removal, replacement
from tfstream.store.write.commit_log import Log
from tfstream.store.write.registry import LogRegistry
from tfstream.store.write.shard_writer import ShardWriter
from tfstream.text import logger
from tfstream.wire import effects, messages
from tfstream.wire import messages_pb2 as pb
from tfstream.wire.ingest_server import Intake

log = logger("tfstream.store")

_T = TypeVar("_T")
_TOKEN = struct.Struct("<16sQ8s")  # the stream's identity, the offset from which nothing may go, and random bytes
_UNBOUNDED = 1 << 62
_AT_ONCE = 8
_REMEMBERED = 64  # deletions whose replies are kept, for clients that have missed them
# In seconds:
_PATIENCE = 10.0  # for another process to take a request, or to end its turn at the annotations
_POLL = 1.0
_EAGER_POLL = 0.02  # for a while after a request, since a second usually follows
_EAGER = 2.0


class Manager:
    """The public methods are for the ingest thread. `post(job)` has that thread run a job, and is safe on any thread.

    `intake()` gives the present `Intake`. The ingest thread tells `sealed` and `removed` the name of such a stream.
    """

    def __init__(
        self, logs: LogRegistry, intake: Callable[[], Intake], post: Callable[[Callable[[], None]], None]
    ) -> None:
        self._logs = logs
        self._intake = intake
        self._post = post
        self.sealed: list[Callable[[str], None]] = []
        self.removed: list[Callable[[str], None]] = []
        self._done: deque[tuple[bytes, pb.Effect]] = deque(maxlen=_REMEMBERED)  # by token; any thread appends

        # The ingest thread's.
        self._running: set[str] = set()
        self._poll_at = self._eager_until = 0.0

    @property
    def idle(self) -> bool:
        return not self._running

    def handle(self, request: pb.Request, send: Callable[[bytes], None]) -> None:
        """The caller has checked the grant. `send` is called once, on the ingest thread."""
        try:
            name = check_name(request.stream)
            if not request.manage.ByteSize():  # a client asks whether anybody is here
                send(pb.Reply(id=request.id).SerializeToString())
                return
            if name in self._running or len(self._running) >= _AT_ONCE:
                raise Busy(f"its work on {name if name in self._running else 'other streams'} to be done")
            try:
                threading.Thread(target=self._work, args=(request, send), name="tfstream-manage", daemon=True).start()
            except RuntimeError as error:
                raise StorageError(f"cannot start a thread: {error}. Raise the limit on threads") from None
            self._running.add(name)
        except Error as error:
            send(messages.refusal(error, request.id))

    def poll(self) -> float:
        """Takes the requests in the root's mailbox, if a look is due. Returns how long the caller may sleep."""
        now = time.monotonic()
        if now >= self._poll_at:
            writing = (each.name for each in self._logs.all() if each.error is None)
            for address in [mailbox.DAEMON] if self._logs.is_daemon else writing:
                for letter in mailbox.take(self._logs.root, address):
                    self._open(letter)
            self._poll_at = now + self._interval(now) / 2
        return self._interval(now)

    def sweep(self) -> None:
        """Completes, in the background, the removals that a crash has cut short."""
        with contextlib.suppress(OSError, RuntimeError):  # the next `rm` tries again
            if removal.leftovers(self._logs.root):
                threading.Thread(target=self._sweep, name="tfstream-manage", daemon=True).start()

    def _interval(self, now: float) -> float:
        return _EAGER_POLL if now < self._eager_until else _POLL

    def _open(self, letter: mailbox.Letter) -> None:
        def answer(reply: bytes) -> None:
            self._poll_at = 0.0
            self._eager_until = time.monotonic() + _EAGER
            letter.answer(reply)

        try:
            request = messages.parse_request(letter.request)[0]
        except Error as error:
            answer(messages.refusal(error, 0))
        else:
            self.handle(request, answer)

    def _finish(self, name: str, send: Callable[[bytes], None], reply: bytes) -> None:
        self._running.remove(name)
        send(reply)

    def _forget(self, name: str, closed: Log | None) -> None:
        """Drops all that this process keeps of a stream that is gone, unless a new one has its name already."""
        if self._logs.get(name) is not closed:
            return
        if closed is not None:
            self._intake().forget(closed)
            self._logs.forget(name)
        for tell in self.removed:
            tell(name)

    # The methods below run on a request's thread.

    def _work(self, request: pb.Request, send: Callable[[bytes], None]) -> None:
        folder = StreamFolder(self._logs.root, request.stream)
        try:
            answer = self._relay(folder, request) or self._answer(folder, request.manage)
            answer.id = request.id
            reply = answer.SerializeToString()
        except Error as error:
            reply = messages.refusal(error, request.id)
        except OSError as error:
            failure = storage_error(f"cannot change {error.filename or folder.path}", error)
            reply = messages.refusal(Busy(str(failure)) if error.errno in NO_DESCRIPTOR else failure, request.id)
        except Exception as error:
            log.exception("%s: a command failed", folder.name)
            reply = messages.refusal(StorageError(f"the writer of {folder.name} failed: {error!r}"), request.id)
        self._post(partial(self._finish, folder.name, send, reply))

    def _on_ingest(self, job: Callable[[], _T]) -> _T:
        result: Future[_T] = Future()

        def run() -> None:
            try:
                result.set_result(job())
            except Exception as error:
                result.set_exception(error)

        self._post(run)
        return result.result()

    def _relay(self, folder: StreamFolder, request: pb.Request) -> pb.Reply | None:
        """The reply of the process that is in charge of the stream, unless that is this one."""
        own = self._logs.get(folder.name)
        if own is not None and own.join_opening():
            return None
        if not self._logs.is_daemon and (holder := lock.holder_of(root_lock(folder.root))):
            address = mailbox.DAEMON
        elif (holder := lock.holder_of(folder.lock)) and not holder.get("ingest"):
            address = folder.name
        else:
            return None
        cure = f"Give {holder['ingest']} in place of the root" if holder.get("ingest") else "Stop it, and try again"
        who = f"process {holder.get('pid', '?')}, which is writing {folder.path}"
        try:
            answer = mailbox.call(folder.root, address, messages.request_head(request), _PATIENCE)
        except OSError as error:
            raise StorageError(f"cannot leave a request in the root for {who}: {error.strerror}. {cure}") from None
        if answer is None:
            if holder not in (lock.holder_of(root_lock(folder.root)), lock.holder_of(folder.lock)):
                raise Busy(f"another writer of {folder.path}")
            raise StorageError(f"{who}, takes no requests: it is stopped, a repair, or an older tfstream. {cure}")
        if not folder.exists():
            self._on_ingest(partial(self._forget, folder.name, own))
        return messages.parse_reply(answer)

    def _answer(self, folder: StreamFolder, asked: pb.Manage) -> pb.Reply:
        action = asked.WhichOneof("action")
        if action == "seal":
            return pb.Reply(effect=self._seal(folder))
        if action == "repair":
            self._repair(folder)
            return pb.Reply()
        if action not in ("remove", "trim_offset", "trim_time"):
            raise RefusedError("this writer does not know that kind of request. Upgrade it")
        if asked.dry_run:
            return pb.Reply(effect=self._dry_run(folder, asked))
        effect = next((effect for token, effect in list(self._done) if token == asked.token), None)
        if effect is None:
            effect = self._remove(folder, asked) if action == "remove" else self._trim(folder, asked)
            self._done.append((asked.token, effect))
        return pb.Reply(effect=effect)

    def _dry_run(self, folder: StreamFolder, asked: pb.Manage) -> pb.Effect:
        removing = asked.HasField("remove")
        if (identity := effects.identity_of(folder)) is None:
            if removing and folder.root.is_dir():
                self._sweep()  # the user may be repeating a command that was killed
            raise _absent(folder)
        if removing and folder.path.is_symlink():
            raise RefusedError(f"{folder.path} is a link. Stop its writer, and delete the link and its folder by hand")
        held = self._held(folder)
        if removing:
            effect = effects.of_removal(folder, identity, held)
        else:
            effect = effects.of_trim(folder, asked, _UNBOUNDED, held)
        effect.producers.extend(self._on_ingest(lambda: self._intake().connected(folder.name)))
        limit = _UNBOUNDED if removing and effect.producers else effect.stop
        effect.token = _TOKEN.pack(identity, limit, os.urandom(8))
        return effect

    def _log(self, folder: StreamFolder) -> Log:
        """The stream's log, once its first recovery has ended."""
        stream = self._on_ingest(lambda: self._logs.open(folder.name, create=False))
        if stream is None:
            raise _absent(folder)
        if not stream.join_opening():
            raise stream.error or _absent(folder)
        return stream

    def _seal(self, folder: StreamFolder) -> pb.Effect:
        def rotate(writer: ShardWriter) -> pb.Effect:
            if not writer.exists:
                raise _absent(folder)
            shard = writer.journal.map
            writer.rotate()
            return pb.Effect(start=shard.first, stop=shard.end, end=shard.end, size=shard.size)

        stream = self._log(folder)
        effect = stream.run(rotate)
        stream.housekeeper.seal_now()
        for tell in self.sealed:
            self._on_ingest(partial(tell, folder.name))
        return effect

    def _repair(self, folder: StreamFolder) -> None:
        stream = self._log(folder)
        with stream.housekeeper.paused():
            stream.run(lambda _: replacement.take_ready(folder, self._logs.disk))

    def _trim(self, folder: StreamFolder, asked: pb.Manage) -> pb.Effect:
        _shown(folder, asked)
        stream = self._log(folder)
        _, limit = _shown(folder, asked)  # again, since only now does the log hold the name
        effect = effects.of_trim(folder, asked, limit, self._held(folder))
        if not asked.unarchived:
            effects.spare_unarchived(folder.name, effect)
        stop = effect.stop

        def rotate(writer: ShardWriter) -> None:
            if writer.journal.map.end <= stop:
                writer.rotate()

        if stop > stream.housekeeper.sealed_end:
            for step in (partial(stream.run, rotate), stream.housekeeper.seal_now):
                with contextlib.suppress(Busy, CorruptionError, OSError):  # on a full disk, what is sealed still goes
                    step()
            effect = effects.of_trim(folder, asked, min(stop, stream.housekeeper.sealed_end), self._held(folder))
        stream.housekeeper.trim(effect.stop)
        log.info("%s: trimmed offsets %d to %d", folder.name, effect.start, effect.stop)
        return effect

    def _remove(self, folder: StreamFolder, asked: pb.Manage) -> pb.Effect:
        disk = self._logs.disk
        self._checked_removal(folder, asked)  # a refusal should not disturb the producers
        note = partial(archive_notes.note_removal, folder.root, _shown(folder, asked)[0], disk)
        with self._alone_with(folder):
            effect = self._checked_removal(folder, asked)
            with contextlib.suppress(OSError):  # a full disk must not prevent the cure
                note()
            try:
                removal.detach(folder, disk)
            finally:
                if not folder.lock.exists():
                    self._on_ingest(partial(self._forget, folder.name, self._logs.get(folder.name)))
        log.info("%s: removed, with offsets %d to %d", folder.name, effect.start, effect.stop)
        try:
            removal.sweep(folder.root, disk)
            note()  # in case there was no room for it before
        except OSError as error:
            raise storage_error(
                f"{folder.name} is removed, but cleaning up failed at {error.filename}", error
            ) from None
        return effect

    def _checked_removal(self, folder: StreamFolder, asked: pb.Manage) -> pb.Effect:
        identity, limit = _shown(folder, asked)
        effect = effects.of_removal(folder, identity, self._held(folder))
        if effect.stop > limit:
            raise RefusedError(f"{folder.name} has gained samples since it was shown. Nothing was deleted: try again")
        if not asked.unarchived:
            effects.spare_unarchived(folder.name, effect)
        return effect

    def _held(self, folder: StreamFolder) -> int | None:
        stream = self._logs.get(folder.name)
        return None if stream is None else stream.housekeeper.held

    @contextlib.contextmanager
    def _alone_with(self, folder: StreamFolder) -> Iterator[None]:
        """Closes the stream's log and takes its locks. Its producers wait meanwhile."""
        with contextlib.ExitStack() as held:
            closing = self._on_ingest(partial(self._logs.suspend, folder.name))
            held.callback(self._on_ingest, partial(self._logs.resume, folder.name))
            if closing is not None:
                closing.join()
            held.callback(lock.Lock(folder.lock, f"stream {folder.path}", "Try again").release)
            annotations = folder.path / ANNOTATIONS
            try:
                if annotations.is_dir():
                    held.enter_context(lock.turn(annotations / folder.lock.name, _PATIENCE))
            except BlockingIOError:
                raise StorageError(f"another process keeps {annotations} locked. Stop it, and try again") from None
            yield

    def _sweep(self) -> None:
        try:
            removal.sweep(self._logs.root, self._logs.disk)
        except OSError as error:
            log.error("cannot delete the files of a removed stream: %s", error)


def _absent(folder: StreamFolder) -> RefusedError:
    return RefusedError(f"there is no stream {folder.name} in {folder.root}")


def _shown(folder: StreamFolder, asked: pb.Manage) -> tuple[bytes, int]:
    """The token's identity and its bound. Raises unless this is the stream that the dry run has shown."""
    if len(asked.token) != _TOKEN.size:
        raise RefusedError("a deletion needs the token of its dry run")
    identity, limit, _ = _TOKEN.unpack(asked.token)
    if (found := effects.identity_of(folder)) != identity:
        other = "" if found is None else ". Another stream has its name, and is left as it is"
        raise RefusedError(f"the stream {folder.name} that was shown has already been removed{other}")
    return identity, limit
