"""CurveZMQ key files. No error and no repr shows a secret key."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from tfstream import atomic
from tfstream.errors import RefusedError
from tfstream.text import logger

VARIABLE = "TFSTREAM_KEYS"

_KEY = re.compile(r"[0-9a-fA-F]{64}")
_FILE_BYTES = 1 << 20

log = logger("tfstream.keys")


@dataclass(frozen=True)
class Keys:
    """One party's secret key and, for a client, the public keys of the daemons that it trusts. 32 bytes each."""

    secret: bytes = field(repr=False)
    daemons: dict[str, bytes] = field(default_factory=dict)  # by address; "" stands for every other address
    path: Path | None = field(default=None, compare=False)

    @property
    def public(self) -> bytes:
        import zmq
        from zmq.utils import z85

        return bytes(z85.decode(zmq.curve_public(z85.encode(self.secret))))

    def daemon(self, address: str) -> bytes:
        """The key that the daemon at `address` must prove that it has."""
        key = self.daemons.get(address) or self.daemons.get("")
        if key is None:
            raise RefusedError(
                f"{self.path} has no public key for the daemon at {address}. "
                "Make a client's keys with: tfstream keygen NAME --daemon daemon.pub"
            )
        return key


def client_keys(keys: str | os.PathLike[str] | Keys | None) -> Keys | None:
    """What a client's `keys=` means: a file, or by default the file that the environment names. "" is no keys."""
    if keys is None:
        keys = os.environ.get(VARIABLE, "")
    if isinstance(keys, Keys):
        return keys
    return read_keys(Path(os.path.expanduser(keys))) if keys else None


def read_keys(path: Path) -> Keys:
    lines, mode = _lines(path)
    secret = None
    daemons = {}
    for number, words in lines:
        match words:
            case ["secret", key] if _KEY.fullmatch(key) and secret is None:
                secret = bytes.fromhex(key)
            case ["daemon", key, *addresses] if _KEY.fullmatch(key):
                daemons.update(dict.fromkeys(addresses or [""], bytes.fromhex(key)))
            case [key] if _KEY.fullmatch(key):
                raise RefusedError(f"{path} holds only a public key. Give the .key file that tfstream keygen wrote")
            case _:
                raise RefusedError(
                    f"{path}:{number} is not a line of a key file. Give the .key file that tfstream keygen wrote"
                )
    if secret is None:
        raise RefusedError(f"{path} holds no secret key. Give the .key file that tfstream keygen wrote")
    if mode & 0o004:
        log.warning("every user of this host can read the secret key in %s. Run chmod o-r on it", path)
    return Keys(secret, daemons, path)


def read_public(key: str, base: Path) -> bytes:
    """A public key, given as its 64 digits or as the path of a .pub file."""
    if _KEY.fullmatch(key):
        return bytes.fromhex(key)
    if re.fullmatch(r"[0-9a-fA-F]{32,}", key):
        raise RefusedError(f"a public key has 64 digits, and this one has {len(key)}. Copy it again")
    path = base / os.path.expanduser(key)
    match _lines(path)[0]:
        case [(_, [found])] if _KEY.fullmatch(found):
            return bytes.fromhex(found)
    raise RefusedError(f"{path} is not a public key file. Give the .pub file that tfstream keygen wrote")


def write_keys(keys: Keys, secret_path: Path, public_path: Path) -> None:
    """Writes both files or neither, and replaces nothing. Only the owner can ever open the secret one."""
    lines = ["# tfstream keys. Keep this file secret.", f"secret {keys.secret.hex()}"]
    lines += [f"daemon {key.hex()} {address}".rstrip() for address, key in keys.daemons.items()]
    made = []
    try:
        for path, mode, text in ((secret_path, 0o600, "\n".join(lines)), (public_path, 0o644, keys.public.hex())):
            path.touch(mode, exist_ok=False)  # reserves the name, even where there are no hard links
            made.append(path)
            atomic.write_file(path, [f"{text}\n".encode()], mode=mode)
    except BaseException as error:
        for written in made:
            written.unlink()
        if not isinstance(error, OSError):
            raise
        cure = ". Choose another name, or delete it first" if isinstance(error, FileExistsError) else ""
        raise RefusedError(f"cannot write {path}: {error.strerror}{cure}") from None


def _lines(path: Path) -> tuple[list[tuple[int, list[str]]], int]:
    """The words of each line that has any, by line number, and the file's mode."""
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            text = file.read(_FILE_BYTES)
            mode = os.fstat(file.fileno()).st_mode
    except OSError as error:
        # Someone may have given the key itself, where its file belongs.
        raise RefusedError(f"cannot read the key file {_KEY.sub('...', str(path))}: {error.strerror}") from None
    lines = [(number, line.partition("#")[0].split()) for number, line in enumerate(text.splitlines(), 1)]
    return [(number, words) for number, words in lines if words], mode
