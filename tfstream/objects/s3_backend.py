"""S3 and the stores that speak its protocol, through botocore. No error that leaves here holds a secret.

botocore has no threads of its own, so it also works in a forked DataLoader worker.
"""

from __future__ import annotations

import base64
import contextlib
import errno
import hashlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import botocore.session
from botocore import UNSIGNED
from botocore import exceptions as failures
from botocore.config import Config
from urllib3.exceptions import HTTPError

from tfstream.errors import StorageError
from tfstream.limits import MIB
from tfstream.objects.backend import Access, Content, Entry, Page, Unreachable, is_transient
from tfstream.objects.driver_errors import is_bad_certificate, masked
from tfstream.objects.workers import UPLOADS

PART_BYTES = 8 * MIB
_COPIED_BYTES = 1024 * MIB  # in one request, of which S3 allows five times as much
_MOST_PARTS = 10_000
_PART_PAUSES = (0.1, 0.4, 1.5)
_TRANSIENT_CODES = {"RequestTimeout", "BadDigest", "IncompleteBody", "ConditionalRequestConflict", "NoSuchUpload"}
_TRANSIENT_CODES |= {"InternalError", "SlowDown", "OperationAborted", "ExpiredToken"}
_TRANSIENT_CODES |= {"Throttling", "ThrottlingException", "IDPCommunicationError"}  # from the service that grants roles
_STALE_KEY_CODES = {"ExpiredToken", "InvalidToken", "InvalidAccessKeyId", "SignatureDoesNotMatch"}
_BROKEN_LINK = (failures.ConnectionError, failures.HTTPClientError, failures.IncompleteReadError, HTTPError)
_NO_ROLE = (failures.CredentialRetrievalError, failures.MetadataRetrievalError)
_NO_CREDENTIALS = (
    "there are no credentials. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
    "or AWS_PROFILE, or for a public bucket AWS_NO_SIGN_REQUEST=true"
)


class _Clients:
    """The process's botocore clients, by their settings. They are shared because making one takes 0.1 s."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock = threading.Lock()
        self.made: dict[tuple[object, ...], Any] = {}


_clients = _Clients()
os.register_at_fork(after_in_child=_clients.reset)


class S3Backend:
    """`silence` is the read timeout of a connection, in seconds."""

    def __init__(self, access: Access, silence: float) -> None:
        self._access = access
        self._silence = silence
        self._client_key = access, silence, *sorted(item for item in os.environ.items() if item[0].startswith("AWS_"))
        self._has_conditional_writes = True
        self._had_credentials = False
        self._abandoned: deque[tuple[str, str]] = deque()  # the URL and the id of each upload that is yet to be aborted

    def page(self, folder: str, after: str, more: str | None) -> Page:
        bucket, key = _split(folder)
        prefix = key + "/" if key else ""
        start = {"ContinuationToken": more} if more else {"StartAfter": prefix + after} if after else {}
        with self._calling("list", folder) as client:
            reply = client.list_objects_v2(Bucket=bucket, Prefix=prefix, Delimiter="/", **start)
        entries = [
            Entry(f"{folder}/{item['Key'][len(prefix) :]}", item["Size"], item.get("ETag", ""))
            for item in reply.get("Contents", ())
            if not item["Key"].endswith("/")  # consoles make such objects to stand for folders
        ]
        folders = [item["Prefix"][len(prefix) : -1] for item in reply.get("CommonPrefixes", ())]
        return Page(entries, folders, reply["NextContinuationToken"] if reply.get("IsTruncated") else None)

    def head(self, url: str) -> Entry | None:
        if not _split(url)[1] or url.endswith("/"):
            return None
        try:
            with self._calling("read", url) as client:
                try:
                    reply = client.head_object(**_place(url))
                except failures.ClientError as error:
                    # The answer to a HEAD has no body, so only a GET tells an expired token from a wrong request.
                    if _code(error) == "400":
                        client.get_object(**_place(url), Range="bytes=0-0")["Body"].close()
                    raise
        except FileNotFoundError:
            return None
        if reply.get("ContentType", "").endswith("directory"):
            return None
        return Entry(url, reply["ContentLength"], reply.get("ETag", ""))

    def read(self, entry: Entry, position: int, size: int) -> bytes:
        version = {"IfMatch": entry.version} if entry.version else {}
        with self._calling("read", entry.url) as client:
            reply = client.get_object(**_place(entry.url), Range=f"bytes={position}-{position + size - 1}", **version)
            with contextlib.closing(reply["Body"]) as body:
                if reply["ContentLength"] != size:
                    raise StorageError(f"{entry.url}: asked for {size} bytes, the store has {reply['ContentLength']}")
                data: bytes = body.read()
        return data

    def write(self, url: str, content: Content, *, replace: bool) -> None:
        with self._calling("write", url) as client:
            if content.size <= PART_BYTES:
                body = _body(content.read_at(0, content.size))
                self._publish(url, partial(client.put_object, **_place(url), **body), replace)
                return
            self._abort_abandoned()
            upload = {**_place(url), "UploadId": client.create_multipart_upload(**_place(url))["UploadId"]}
            try:
                parts = {"Parts": self._send_parts(url, upload, content)}
                self._publish(url, partial(client.complete_multipart_upload, **upload, MultipartUpload=parts), replace)
            except BaseException:
                self._abandoned.append((url, upload["UploadId"]))
                self._abort_abandoned()
                raise

    def move(self, entry: Entry, url: str) -> None:
        """The store copies the object by itself."""
        source = _place(entry.url)
        with self._calling("move", entry.url) as client:
            if entry.size <= _COPIED_BYTES:
                client.copy_object(**_place(url), CopySource=source)
            else:
                upload = {**_place(url), "UploadId": client.create_multipart_upload(**_place(url))["UploadId"]}
                parts = []
                try:
                    for number, start in enumerate(range(0, entry.size, _COPIED_BYTES), 1):
                        span = f"bytes={start}-{min(start + _COPIED_BYTES, entry.size) - 1}"
                        done = client.upload_part_copy(
                            **upload, PartNumber=number, CopySource=source, CopySourceRange=span
                        )
                        parts.append({"PartNumber": number, "ETag": done["CopyPartResult"]["ETag"]})
                    client.complete_multipart_upload(**upload, MultipartUpload={"Parts": parts})
                except BaseException:
                    self._abandoned.append((url, upload["UploadId"]))
                    raise
            client.delete_object(**source)

    def sweep(self, folder: str) -> None:
        self._abort_abandoned()
        bucket, key = _split(folder)
        with contextlib.suppress(StorageError, OSError, Unreachable), self._calling("list", folder) as client:
            for upload in client.list_multipart_uploads(Bucket=bucket, Prefix=key + "/").get("Uploads", ()):
                # A deeper key may belong to an archive whose prefix lies inside this folder.
                if upload["Key"].rpartition("/")[0] == key:
                    client.abort_multipart_upload(Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"])

    def endpoint(self) -> str | None:
        """Where requests go, by the settings, the variables or botocore's files. It sends nothing."""
        with contextlib.suppress(failures.BotoCoreError, ValueError):
            return str(self._connect(unsigned=True).meta.endpoint_url)
        return None

    def _publish(self, url: str, request: Callable[..., object], replace: bool) -> None:
        """Makes the request after which the object is visible. Without `replace`, only if there is none yet."""
        if replace:
            request()
            return
        if self._has_conditional_writes:
            try:
                request(IfNoneMatch="*")
                return
            except failures.ClientError as error:
                if _code(error) != "NotImplemented" and _status(error) != 501:  # as Backblaze B2 answers
                    raise
        if self.head(url) is not None:
            raise FileExistsError(errno.EEXIST, "It exists", url)
        request()
        self._has_conditional_writes = False

    def _send_parts(self, url: str, upload: dict[str, str], content: Content) -> list[dict[str, Any]]:
        """Uploads the parts in parallel. After an error it waits for those under way, which could outlive an abort."""
        step = max(PART_BYTES, -(-content.size // _MOST_PARTS))
        errors: list[Exception] = []

        def send(number: int) -> dict[str, Any]:
            for pause in (*_PART_PAUSES, None):  # a retry of one part is cheaper than one of the whole upload
                if errors:
                    break
                try:
                    body = _body(content.read_at((number - 1) * step, step))
                    with self._calling("write", url) as client:
                        reply = client.upload_part(**upload, PartNumber=number, **body)
                    return {"PartNumber": number, "ETag": reply["ETag"]}
                except Exception as error:
                    if pause is None or not isinstance(error, Unreachable):
                        errors.append(error)
                    else:
                        time.sleep(pause)
            return {}

        parts = list(UPLOADS.map(send, range(1, -(-content.size // step) + 1)))
        if errors:
            raise errors[0]
        return parts

    def _abort_abandoned(self) -> None:
        """Frees the parts of failed uploads, which are billed. While the store is down, they stay on the list."""
        while True:
            try:
                url, upload_id = abandoned = self._abandoned.popleft()
            except IndexError:
                return
            try:
                with contextlib.suppress(StorageError), self._calling("write", url) as client:
                    try:
                        client.abort_multipart_upload(**_place(url), UploadId=upload_id)
                    except failures.ClientError as error:
                        if _code(error) != "NoSuchUpload":
                            raise
            except Unreachable:
                self._abandoned.append(abandoned)
                return

    @contextlib.contextmanager
    def _calling(self, verb: str, url: str) -> Iterator[Any]:
        """Yields the client, and translates botocore's errors into those of a `Backend`."""
        try:
            yield self._client()
            self._had_credentials = True
        except failures.ClientError as error:
            if _code(error) in _STALE_KEY_CODES:
                _clients.made.pop(self._client_key, None)  # a client reads the file of keys only once
            raise self._refusal(verb, url, error) from None
        except failures.SSLError as error:
            if not is_bad_certificate(error):
                raise Unreachable(self._masked(error)) from None
            raise StorageError(f"cannot {verb} {url}: {self._masked(error)}. Set AWS_CA_BUNDLE") from None
        except _BROKEN_LINK as error:
            if type(error.__context__) is ValueError:  # http.client refused a header
                raise StorageError(f"cannot {verb} {url}: the key id, token or region holds a line end") from None
            raise Unreachable(self._masked(error)) from None
        except failures.NoCredentialsError:
            _clients.made.pop(self._client_key, None)  # so that the next call looks for them again
            # botocore says the same when the metadata server is busy, or while a file of keys is being replaced.
            if self._had_credentials or not _is_set("AWS_EC2_METADATA_DISABLED"):
                raise Unreachable(_NO_CREDENTIALS) from None
            raise StorageError(f"cannot {verb} {url}: {_NO_CREDENTIALS}") from None
        except (*_NO_ROLE, RuntimeError) as error:
            # For credentials that are expired even after a refresh, botocore has neither a class nor a field.
            if isinstance(error, RuntimeError) and "still expired" not in str(error):
                raise
            _clients.made.pop(self._client_key, None)  # a client can wait minutes before it asks for the role again
            raise Unreachable(self._masked(error)) from None
        except (failures.BotoCoreError, ValueError) as error:
            raise StorageError(f"cannot {verb} {url}: {self._masked(error)}") from None

    def _refusal(self, verb: str, url: str, error: Any) -> Exception:
        status = _status(error)
        code = _code(error)
        message = error.response.get("Error", {}).get("Message", "")
        said = self._masked(f"{code}: {message}".rstrip(".: "))
        if code in _TRANSIENT_CODES or is_transient(status):
            return Unreachable(said)
        if status == 412 and verb == "write":
            return FileExistsError(errno.EEXIST, "It exists", url)
        if status in (404, 412) and verb == "read" and code != "NoSuchBucket":
            return FileNotFoundError(errno.ENOENT, "No such object", url)
        advice = {
            403: ". Check the credentials and their rights",
            404: ". Check the bucket's name and the endpoint",
        }.get(status, "")
        return StorageError(f"cannot {verb} {url}: {said}{advice}")

    def _masked(self, message: object) -> str:
        return masked(message, (self._access.secret, self._access.key_id))

    def _client(self) -> Any:
        with _clients.lock:
            if (client := _clients.made.get(self._client_key)) is None:
                client = _clients.made[self._client_key] = self._connect(unsigned=_is_set("AWS_NO_SIGN_REQUEST"))
            return client

    def _connect(self, *, unsigned: bool) -> Any:
        access = self._access
        config = Config(
            connect_timeout=min(self._silence, 10.0),
            read_timeout=self._silence,
            retries={"mode": "standard", "total_max_attempts": 1},
            max_pool_connections=48,
            tcp_keepalive=True,
            signature_version=UNSIGNED if unsigned else None,
            # Content-MD5 is signed, and is the one checksum that every store checks.
            s3={"payload_signing_enabled": False},
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        session = botocore.session.get_session()
        # No date is used, and parsing them is most of what a listing costs.
        session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=lambda text: text)
        return session.create_client(
            "s3",
            endpoint_url=access.endpoint,
            region_name=access.region or os.environ.get("AWS_REGION") or None,
            aws_access_key_id=access.key_id,
            aws_secret_access_key=access.secret,
            config=config,
        )


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes")


def _code(error: Any) -> str:
    return str(error.response.get("Error", {}).get("Code", ""))


def _status(error: Any) -> int:
    return int(error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))


def _split(url: str) -> tuple[str, str]:
    bucket, _, key = url.partition("://")[2].partition("/")
    return bucket, key


def _place(url: str) -> dict[str, str]:
    return dict(zip(("Bucket", "Key"), _split(url), strict=True))


def _body(data: bytes) -> dict[str, Any]:
    return {"Body": data, "ContentMD5": base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()}
