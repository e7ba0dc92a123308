"""Translates the errors of the stores' libraries, and masks the secrets that their messages quote.

Each fsspec driver has its own classes, and none is imported here. An error that is not known to be permanent counts as
transient: a needless retry costs only time, while giving up would end a training run.
"""

from __future__ import annotations

import errno
import json
import os
import re
import ssl
from collections.abc import Iterable
from urllib.parse import quote

from tfstream.errors import StorageError
from tfstream.objects.backend import Unreachable, is_transient

SECRET_NAME = re.compile(r"(?i)secret|passw|token|key|credential|connection_string")
"""Matches the names of variables and options that can hold a secret."""

_STORE_VARIABLES = ("AWS_", "AZURE_", "GOOGLE_", "FSSPEC_", "HF_", "OSS_")
_NOT_SECRET = ("_FILE", "_PATH", "_URI", "_CREDENTIALS")  # such variables say where a secret is
_LONGEST = 400
_MISTAKES = (ValueError, TypeError, LookupError, AttributeError, NotImplementedError, ImportError, FileNotFoundError)
_PERMANENT_ERRNOS = {errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ENOSPC, errno.EDQUOT, errno.EROFS}
_DENIAL_CLASSES = {"error_perm", "AuthenticationException", "BadHostKeyException"}  # ftplib's and paramiko's
_DENIAL_TEXT = re.compile(r"(?i)^Forbidden|permission denied|access denied")  # gcsfs's 403 is a plain OSError


def translated(error: Exception, verb: str, url: str, secrets: Iterable[str] = ()) -> Exception:
    """The error that a `Backend` raises in place of `error`."""
    chain = _causes(error)
    status = next(filter(None, map(_status, chain)), None)
    said = _description(error, status, secrets)
    if status is not None and is_transient(status):
        return Unreachable(said)
    if verb == "write" and (isinstance(error, FileExistsError) or status == 412):
        return FileExistsError(errno.EEXIST, "It exists", url)
    if verb in ("read", "list") and (isinstance(error, FileNotFoundError) or status in (404, 412, 416)):
        return FileNotFoundError(errno.ENOENT, "No such object", url)
    if verb == "write" and (isinstance(error, FileNotFoundError) or status == 404):
        return StorageError(f"cannot {verb} {url}: {said}. Check that its bucket or container exists")
    if status in (401, 403) or any(map(_is_denial, chain)):
        return StorageError(f"cannot {verb} {url}: {said}. Check the credentials and their rights")
    if status is not None or _is_permanent(error):
        return StorageError(f"cannot {verb} {url}: {said}")
    return Unreachable(said)


def is_bad_certificate(error: BaseException) -> bool:
    """Whether TLS verification failed. HTTP libraries wrap that error in their own, often without `from`."""
    return any(isinstance(cause, ssl.SSLCertVerificationError) for cause in _causes(error, implicit=True))


def _causes(error: BaseException, *, implicit: bool = False) -> list[BaseException]:
    """The error, and those that it was raised from. With `implicit`, also those that were being handled."""
    chain = [error]
    while (cause := chain[-1].__cause__ or (chain[-1].__context__ if implicit else None)) and cause not in chain:
        chain.append(cause)
    return chain


def _status(error: BaseException) -> int | None:
    """The HTTP status, wherever the Azure SDK, aiohttp, gcsfs or requests keeps it."""
    found = [getattr(error, name, None) for name in ("status_code", "status", "code")]
    found.append(getattr(getattr(error, "response", None), "status_code", None))
    return next((int(status) for status in found if isinstance(status, int) and 400 <= status < 600), None)


def _is_denial(error: BaseException) -> bool:
    names = {kind.__name__ for kind in type(error).__mro__}
    return isinstance(error, PermissionError) or bool(names & _DENIAL_CLASSES or _DENIAL_TEXT.search(str(error)))


def _is_permanent(error: Exception) -> bool:
    if isinstance(error, json.JSONDecodeError):  # an answer that was cut short, or a proxy's page
        return False
    if isinstance(error, _MISTAKES) or is_bad_certificate(error):
        return True
    return isinstance(error, OSError) and error.errno in _PERMANENT_ERRNOS


def _description(error: Exception, status: int | None, secrets: Iterable[str]) -> str:
    text = str(error).partition("\nRequestId:")[0]  # Azure goes on to quote the signature
    code = getattr(error, "error_code", None)
    labels = [type(error).__name__, status, getattr(code, "value", code)]
    return masked(f"{' '.join(str(label) for label in labels if label)}: {text}", secrets).rstrip(".: ")


def masked(message: object, secrets: Iterable[str | None] = ()) -> str:
    """`message` as one short line, without `secrets`, the stores' secret variables, or what looks like a secret."""
    text = re.sub(r"://[^/\s]*:[^/\s]*@", "://", str(message))
    text = re.sub(r"(https?://[^\s?]*|url: /[^\s?]*)\?[^\s'\"]*", r"\1", text)  # a signed address has them in its query
    names = [name for name in os.environ if name.startswith(_STORE_VARIABLES) and not name.endswith(_NOT_SECRET)]
    for secret in [*secrets, *(os.environ[name] for name in names if SECRET_NAME.search(name))]:
        if secret and secret.strip():
            for form in (secret.strip(), quote(secret, safe="")):
                text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(form)}(?![A-Za-z0-9])", "***", text)
    text = re.sub(r"(?i)\b((?:sig|\w*(?:signature|key|token|secret|password))=|Bearer )[^\s;&'\"]+", r"\1***", text)
    text = re.sub(r"(?is)(Credential=|Invalid header value).*", r"\1 ***", text)
    return " ".join(text.split())[:_LONGEST]
