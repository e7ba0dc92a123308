"""The settings, their defaults and their checks. Every `Settings` is valid, and never prints a secret."""

from __future__ import annotations

import ipaddress
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    SecretStr,
    ValidationInfo,
    model_validator,
)

from tfstream.daemon.config.units import format_duration, format_size, parse_duration, parse_size
from tfstream.errors import RefusedError
from tfstream.objects.bucket import checked_url
from tfstream.store.format.layout import check_name
from tfstream.store.policy import Policy
from tfstream.wire.keys import read_keys, read_public

_DEFAULT = Policy()
_OFF = ("none", "null", "off", "no", "false", "never", "unlimited")
_IPC_PATH_BYTES = 107


class FileText(str):
    """A value from a configuration file. If it is a relative path, it is relative to `folder`, the file's own."""

    folder: Path


def _text(value: object) -> str:
    if value is None or value == "":
        raise ValueError("has no value. Give it one, or take the line out")
    if isinstance(value, dict | list):
        raise ValueError("takes one value, not a list or a section")
    if "\0" in str(value):
        raise ValueError("holds a NUL character")
    return str(value)


def _base_folder(value: object) -> Path:
    return value.folder if isinstance(value, FileText) else Path()


def _absolute(text: str, base: Path) -> Path:
    expanded = os.path.expanduser(text)
    if expanded.startswith("~"):
        raise ValueError(f"{text!r:.200} starts at the home of an unknown user. Write the full path")
    if re.search(r"\$[A-Za-z_{]", text):
        raise ValueError(f"{text!r:.200} holds a variable, and those are not expanded. Write the full path, or use ~")
    return Path(os.path.abspath(base / expanded))


def _path(value: object) -> Path:
    if re.match(r"[A-Za-z][A-Za-z0-9+]*://", text := _text(value)):
        raise ValueError("must be a path on this host, not a URL. For an object store, set archive.url")
    return _absolute(text, _base_folder(value))


def _is_off(value: object) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in _OFF)


def _positive(parse: Callable[[object], float], *, optional: bool) -> BeforeValidator:
    def check(value: object) -> float | None:
        if optional and _is_off(value):
            return None
        if (amount := parse(_text(value))) > 0:
            return amount
        raise ValueError("must be more than 0" + (". For no bound, write none" if optional else ""))

    return BeforeValidator(check)


def _formatted(show: Callable[[Any], str]) -> PlainSerializer:
    # Older versions of pydantic ask for a signature, which a built-in function lacks.
    return PlainSerializer(lambda value: show(value), return_type=str, when_used="json-unless-none")


def _host_and_port(text: str, example: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.*-]+)):([0-9]{1,5})/?", text)
    if not match or not 0 < int(match[3]) < 1 << 16:
        raise ValueError(f"needs a host and a port from 1 to 65535. Write it like {example}")
    host = match[1] or match[2]
    return {"localhost": "127.0.0.1", "*": "0.0.0.0"}.get(host.lower(), host), int(match[3])


def _format_address(address: tuple[str, int]) -> str:
    host, port = address
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _address(value: object) -> str:
    scheme, _, rest = _text(value).strip().rpartition("://")
    example = "tcp://127.0.0.1:7450 or ipc:///run/tfstream/ingest"
    if scheme.lower() in ("tcp", ""):
        return f"tcp://{_format_address(_host_and_port(rest, example))}"
    if scheme.lower() != "ipc" or not rest:
        raise ValueError(f"is not a tcp or ipc address. Write it like {example}")
    if rest.startswith("@"):
        raise ValueError(f"is an abstract socket, which has no mode to guard it. Write it like {example}")
    path = _absolute(rest, _base_folder(value))
    if len(os.fsencode(path)) > _IPC_PATH_BYTES:
        raise ValueError(f"{str(path)!r:.200} is longer than a socket's {_IPC_PATH_BYTES} bytes. Use a shorter path")
    return f"ipc://{path}"


def is_local(address: str) -> bool:
    if address.startswith("ipc://"):
        return True
    host = address.removeprefix("tcp://").rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "lo"


def _metrics(value: object) -> tuple[str, int] | None:
    if _is_off(value):
        return None
    return _host_and_port(_text(value).strip().removeprefix("http://"), "127.0.0.1:7452, or off")


def _file_mode(value: object) -> int:
    if match := re.fullmatch(r"(?:0o?)?([67][0-7][0-7])", _text(value)):
        return int(match[1], 8)
    raise ValueError(f"{value!r:.60} is not an octal mode that lets the owner in. Write it like 660")


def _url(value: object) -> str | None:
    if value is None:
        return None
    text = _text(value).strip()
    if not re.match(r"[A-Za-z][A-Za-z0-9+]*://.", text):
        raise ValueError("is not a URL. Write it like s3://bucket/prefix, or for an endpoint https://host:9000")
    if "?" in text or ("@" in text and not text.startswith("file:")):
        raise ValueError("must hold no '@' or '?'. Give credentials as access_key_id and secret_access_key")
    return text


def _store_url(value: object) -> str | None:
    """As `_url`, but a user or an account may come before the host, as in abfs://container@account."""
    if value is None or "@" not in _text(value) or "?" in _text(value):
        return _url(value)
    text = _text(value).strip()
    _url(text.replace("@", ""))
    checked_url(text)  # refuses a password
    return text


def _list(value: object) -> list[str]:
    """Accepts a YAML list, or one value whose items are separated by commas or spaces."""
    if isinstance(value, list):
        return [_text(item) for item in value]
    return [] if value is None else _text(value).replace(",", " ").split()


def _patterns(value: object) -> tuple[str, ...]:
    if isinstance(value, str) and value.lower() in ("true", "false", "yes", "no", "all"):
        raise ValueError(f'takes names of streams. For every stream, write ["*"]; for one of this name, [{value}]')
    for pattern in (patterns := _list(value)):
        if not re.fullmatch(r"[A-Za-z0-9_.*?-]{1,128}", pattern):
            raise ValueError(f"{pattern!r:.150} can match no stream. Write a name, with * and ? as wildcards")
    return tuple(patterns)


def _read_key(read: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return read(*arguments)
    except RefusedError as error:
        raise ValueError(str(error)) from None  # pydantic reports only this type


def _public_key(value: object) -> Any:
    return _read_key(read_public, _text(value), _base_folder(value))


def _daemon_keys(value: object, info: ValidationInfo) -> Any:
    path = _path(value)
    # Under systemd the daemon's user cannot read the file itself, and gets a copy with the same name.
    credentials = (info.context or {}).get("credentials")
    if credentials and os.path.exists(copy := Path(credentials, path.name)):
        path = copy
    return _read_key(read_keys, path)


def _keyword(value: object) -> str:
    word = _text(value).lower()
    return "warning" if word == "warn" else word


_EmptyIfNone = BeforeValidator(lambda value: {} if value is None else value)
_Size = Annotated[int, BeforeValidator(lambda value: parse_size(_text(value))), _formatted(format_size)]
_SizeBound = Annotated[int | None, _positive(parse_size, optional=True), _formatted(format_size)]
_AgeBound = Annotated[float | None, _positive(parse_duration, optional=True), _formatted(format_duration)]
_Address = Annotated[str, BeforeValidator(_address)]
_Url = Annotated[str | None, BeforeValidator(_url)]
_Patterns = Annotated[tuple[str, ...], BeforeValidator(_patterns)]
_OptionalText = BeforeValidator(lambda value: None if value is None else _text(value))
_StreamName = Annotated[str, BeforeValidator(lambda value: check_name(value, "stream"))]
_ClientName = Annotated[str, BeforeValidator(lambda value: check_name(value, "client"))]
_ReaderName = Annotated[str, BeforeValidator(lambda value: check_name(value, "reader"))]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_if_none(cls, value: Any) -> Any:
        """In YAML, a section with nothing under it is None."""
        return {} if value is None else value


class ShardSettings(Section):
    max_bytes: Annotated[int, _positive(parse_size, optional=False), _formatted(format_size)] = _DEFAULT.shard_bytes
    max_age: _AgeBound = _DEFAULT.shard_age


class RetentionSettings(Section):
    max_bytes: _SizeBound = None
    max_age: _AgeBound = None
    wait_for: Annotated[tuple[_ReaderName, ...], BeforeValidator(_list)] = ()


class StreamSettings(Section):
    """Overrides for one stream. A key that is not given takes the daemon's value, not the default."""

    min_free: _Size = _DEFAULT.min_free
    shard: ShardSettings = Field(default_factory=ShardSettings)
    retention: RetentionSettings = Field(default_factory=RetentionSettings)


class ArchiveSettings(Section):
    url: Annotated[str | None, BeforeValidator(_store_url)] = None
    endpoint: _Url = None
    region: Annotated[str | None, _OptionalText] = None
    access_key_id: Annotated[SecretStr | None, _OptionalText] = None
    secret_access_key: Annotated[SecretStr | None, _OptionalText] = None
    allow_http: bool = False
    stop_timeout: Annotated[
        float, BeforeValidator(lambda value: parse_duration(_text(value))), _formatted(format_duration)
    ] = 300.0

    @model_validator(mode="after")
    def _check_together(self) -> ArchiveSettings:
        if self.url is None and (self.endpoint or self.access_key_id or self.secret_access_key):
            raise ValueError("has no url, so nothing would be archived. Add url: s3://bucket/prefix")
        if (self.access_key_id is None) != (self.secret_access_key is None):
            raise ValueError("needs access_key_id and secret_access_key together, or neither")
        return self


class LogSettings(Section):
    level: Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(_keyword)] = "info"
    format: Annotated[Literal["text", "json"], BeforeValidator(_keyword)] = "text"


class ClientSettings(Section):
    key: Annotated[bytes, BeforeValidator(_public_key), _formatted(bytes.hex)]
    write: _Patterns = ()
    read: _Patterns = ()
    admin: _Patterns = ()


class AuthSettings(Section):
    keys: Annotated[Any, PlainValidator(_daemon_keys), _formatted(lambda keys: str(keys.path))] = None
    clients: Annotated[dict[_ClientName, ClientSettings], _EmptyIfNone] = Field(default_factory=dict)
    allow_unauthenticated_network: bool = False

    @model_validator(mode="after")
    def _check_together(self) -> AuthSettings:
        if self.clients and self.keys is None:
            raise ValueError(
                "has clients, but the daemon has no keys. Run tfstream keygen daemon, add keys: daemon.key"
            )
        owners: dict[bytes, str] = {}
        for name, client in self.clients.items():
            if (owner := owners.setdefault(client.key, name)) != name:
                raise ValueError(
                    f"the clients {owner} and {name} have the same key. Make them one, or run keygen again"
                )
        return self


class BadSetting(ValueError):
    """A conflict between settings. It is reported at the setting `name`."""

    def __init__(self, name: str, message: str) -> None:
        super().__init__(message)
        self.name = name


class Settings(Section):
    root: Annotated[Path, BeforeValidator(_path)] = Field(default_factory=lambda: _path("tfstream-data"))
    ingest: _Address = "tcp://127.0.0.1:7450"
    reader: _Address = "tcp://127.0.0.1:7451"
    metrics: Annotated[tuple[str, int] | None, BeforeValidator(_metrics), _formatted(_format_address)] = (
        "127.0.0.1",
        7452,
    )
    ipc_mode: Annotated[int, BeforeValidator(_file_mode), _formatted("{:o}".format)] = 0o660
    min_free: _Size = _DEFAULT.min_free
    shard: ShardSettings = Field(default_factory=ShardSettings)
    retention: RetentionSettings = Field(default_factory=RetentionSettings)
    streams: Annotated[dict[_StreamName, StreamSettings], _EmptyIfNone] = Field(default_factory=dict)
    archive: ArchiveSettings = Field(default_factory=ArchiveSettings)
    auth: AuthSettings = Field(default_factory=AuthSettings)
    log: LogSettings = Field(default_factory=LogSettings)

    @model_validator(mode="after")
    def _check_together(self) -> Settings:
        if self.ingest == self.reader:
            raise BadSetting("reader", f"{self.reader} is the ingest address too. Give each an address of its own")
        for name, address in (("ingest", self.ingest), ("reader", self.reader)):
            if self.metrics and address == f"tcp://{_format_address(self.metrics)}":
                raise BadSetting(name, f"{address} is the metrics address too. Give each an address of its own")
            if not (is_local(address) or self.auth.keys or self.auth.allow_unauthenticated_network):
                raise BadSetting(
                    name,
                    f"{address} would be open to anyone on the network. Set auth.keys (see tfstream keygen --help), "
                    "or set auth.allow_unauthenticated_network to true",
                )
        return self

    def policy(self, stream_name: str) -> Policy:
        stream = self._stream_settings(stream_name)
        return Policy(
            shard_bytes=stream.shard.max_bytes,
            shard_age=stream.shard.max_age,
            keep_bytes=stream.retention.max_bytes,
            keep_age=stream.retention.max_age,
            wait_for=stream.retention.wait_for,
            min_free=stream.min_free,
        )

    def needs_restart(self, new: Settings) -> list[str]:
        """The settings in which `new` differs, and that a running daemon cannot change."""
        fixed = ("root", "ingest", "reader", "metrics", "ipc_mode", "archive")
        changed = [name for name in fixed if getattr(new, name) != getattr(self, name)]
        return changed if new.auth.keys == self.auth.keys else [*changed, "auth.keys"]

    def document(self) -> dict[str, Any]:
        """Every setting in force, as a file would spell it, with secrets masked."""
        streams = {name: self._stream_settings(name) for name in self.streams}
        document = self.model_copy(update={"streams": streams}).model_dump(mode="json")
        if self.auth.keys is None:
            del document["auth"]["keys"]
        return document

    def _stream_settings(self, name: str) -> StreamSettings:
        own = self.streams.get(name) or StreamSettings()
        return StreamSettings.model_construct(
            min_free=own.min_free if "min_free" in own.model_fields_set else self.min_free,
            shard=self.shard.model_copy(update=own.shard.model_dump(exclude_unset=True)),
            retention=self.retention.model_copy(update=own.retention.model_dump(exclude_unset=True)),
        )
