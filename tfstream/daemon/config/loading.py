"""Loads `Settings` from a file, the environment and flags; each overrides the one before.

YAML gives the file its structure only. Every value stays text until its setting parses it, so YAML never turns
`on`, `2024`, `1e9` or `0660` into something else. Every error is one line that names its file line, variable or flag.
"""

from __future__ import annotations

import difflib
import os
import re
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from tfstream.daemon.config.settings import BadSetting, FileText, Section, Settings
from tfstream.errors import Error
from tfstream.limits import MIB
from tfstream.text import logger

__all__ = ["ConfigError", "Settings", "load"]

_KeyPath = tuple[str, ...]  # such as ("shard", "max_age")

_MAX_FILE_BYTES = MIB
_MAX_VALUES = 200_000  # once aliases are expanded
_MAX_DEPTH = 16
_PREFIX = "TFSTREAM_"
_ALIASES = {"shard_bytes": "shard_max_bytes"}

log = logger("tfstream.config")


class ConfigError(Error):
    """A setting is wrong."""


def load(path: Path | None, flags: Mapping[str, Any], environ: Mapping[str, str]) -> Settings:
    """`flags` are named as on the command line, with underscores; one that is None was not given."""
    tree: dict[str, Any] = {}
    origins: dict[_KeyPath, str] = {}
    if path is not None:
        tree = _YamlFile(path, origins).read()
        if not tree:  # often the result of a failed copy or template
            log.warning("%s holds no settings, so the defaults apply", path)
    known = {"_".join(keys): keys for keys in _fixed_key_paths(Settings)}
    for variable, value in sorted(environ.items()):
        name = variable.removeprefix(_PREFIX).lower()
        name = _ALIASES.get(name, name)
        if variable.startswith(_PREFIX) and value:
            if name in known:
                _put(tree, origins, known[name], value, variable)
            elif near := difflib.get_close_matches(name, known, 1, 0.87):
                raise ConfigError(f"{variable!r} is no setting. Did you mean {_PREFIX + near[0].upper()}?")
            elif near := difflib.get_close_matches(name, known, 1, 0.75):  # it may be meant for another program
                log.warning("%r is no setting, and is ignored. Did you mean %s?", variable, _PREFIX + near[0].upper())
    for flag, value in flags.items():
        if value is not None:
            _put(tree, origins, known[_ALIASES.get(flag, flag)], str(value), f"--{flag.replace('_', '-')}")
    try:
        return Settings.model_validate(tree, context={"credentials": environ.get("CREDENTIALS_DIRECTORY")})
    except ValidationError as error:
        problem = _explain(error, origins)
    raise ConfigError(problem)


def _put(tree: dict[str, Any], origins: dict[_KeyPath, str], keys: _KeyPath, value: str, origin: str) -> None:
    for depth, key in enumerate(keys[:-1], 1):
        if tree.get(key) is None:
            tree[key] = {}
        origins.setdefault(keys[:depth], origin)
        tree = tree[key]
        if not isinstance(tree, dict):
            return  # the file has a value where a section belongs, which validation reports
    tree[keys[-1]] = value
    origins[keys] = origin


class _YamlFile:
    """Reads a YAML file as dicts, lists, text and None, and notes the line of each key in `origins`."""

    def __init__(self, path: Path, origins: dict[_KeyPath, str]) -> None:
        self._path = Path(os.path.abspath(os.path.expanduser(path)))
        self._origins = origins
        self._values_left = _MAX_VALUES

    def read(self) -> dict[str, Any]:
        try:
            with open(self._path, "rb") as file:
                data = file.read(_MAX_FILE_BYTES + 1)
            if len(data) > _MAX_FILE_BYTES:
                raise ConfigError(
                    f"{self._path} is over {_MAX_FILE_BYTES // MIB} MiB, too large for a configuration file"
                )
            nodes = [node for node in yaml.compose_all(data, yaml.SafeLoader) if node.value != ""]
        except OSError as error:
            raise ConfigError(f"cannot read the configuration file {self._path}: {error.strerror}") from None
        except RecursionError:
            raise ConfigError(f"{self._path} is nested too deeply for a configuration file") from None
        except yaml.MarkedYAMLError as error:
            raise ConfigError(self._explain_syntax(error, data)) from None
        except yaml.YAMLError:
            raise ConfigError(f"{self._path} is not plain text in UTF-8. Save it as UTF-8") from None
        if len(nodes) > 1:
            raise self._error(nodes[1], "a second document starts here. Take out the --- before it")
        tree = self._value(nodes[0], ()) if nodes else None
        if not isinstance(tree, dict | None):
            raise self._error(nodes[0], "expected lines of the form 'key: value', with a space after the colon")
        return tree or {}

    def _explain_syntax(self, error: yaml.MarkedYAMLError, data: bytes) -> str:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = error.problem or ""
        if "'\\t'" in problem:
            return f"{self._path}:{line}: YAML takes no tab here. Use spaces"
        if "'`'" in problem:
            return f"{self._path}:{line}: YAML takes no backtick here. If this is a code fence, take it out"
        if (at := data.find("\N{NO-BREAK SPACE}".encode())) >= 0:
            line = data.count(b"\n", 0, at) + 1
            return f"{self._path}:{line}: this holds a no-break space, as web pages do. Type a plain space"
        # The parser quotes the names of aliases and tags, and a secret can look like one.
        problem = re.sub(r" '[^'<]{3,}'", "", problem)
        if error.context_mark and error.context_mark.line + 1 != line:
            problem += f", in what starts on line {error.context_mark.line + 1}"
        return f"{self._path}:{line}: {problem}. Check the indentation, and quote values that hold * : # or brackets"

    def _error(self, node: yaml.Node, problem: str) -> ConfigError:
        return ConfigError(f"{self._path}:{node.start_mark.line + 1}: {problem}")

    def _value(self, node: yaml.Node, keys: _KeyPath, depth: int = 0) -> Any:
        self._values_left -= 1
        if self._values_left < 0 or depth > _MAX_DEPTH:
            raise self._error(node, "this is nested too deeply, or its aliases expand too far")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, keys, depth)
        if isinstance(node, yaml.SequenceNode):
            # In a list, even `null` is a name.
            items = [(self._value(item, keys, depth + 1), item) for item in node.value]
            return [item.value if value is None else value for value, item in items]
        if node.tag.endswith(":null"):
            if node.value == "~" and keys == ("root",):
                raise self._error(node, "root: in YAML a bare ~ means no value. For the home folder, write ~/")
            return None
        text = FileText(node.value)
        text.folder = self._path.parent
        return text

    def _mapping(self, node: yaml.MappingNode, keys: _KeyPath, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        lines: dict[str, int] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._error(key, "a key must be a plain word")
            name = key.value
            if name in lines:
                raise self._error(key, f"{_dotted((*keys, name))} is already set on line {lines[name]}. Keep one")
            lines[name] = key.start_mark.line + 1
            if key.tag.endswith(":merge"):
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(section := self._value(source, keys, depth + 1), dict):
                        raise self._error(key, "<< takes the alias of a section")
                    merged = {**section, **merged}
            else:
                own[name] = self._value(value, (*keys, name), depth + 1)
        self._origins.update({(*keys, name): f"{self._path}:{line}" for name, line in lines.items()})
        return {**merged, **own}


def _dotted(keys: _KeyPath) -> str:
    """Joins the keys. If a missing space made a value part of its key, that part is hidden: it may be a secret."""
    return ".".join(repr(re.sub(r"(?s)([:= ]).+", r"\1...", key)[:130])[1:-1] for key in keys)


def _is_section(kind: object) -> bool:
    return typing.get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, Section)


def _fixed_key_paths(section: Any) -> Iterator[_KeyPath]:
    """The key paths of all settings, except those under a stream's or a client's name."""
    for name, field in section.model_fields.items():
        if _is_section(field.annotation):
            yield from ((name, *keys) for keys in _fixed_key_paths(field.annotation))
        elif typing.get_origin(field.annotation) is not dict:
            yield (name,)


def _section_at(keys: _KeyPath) -> Any:
    kind: Any = Settings
    for key in keys:
        kind = kind.model_fields[key].annotation if _is_section(kind) else typing.get_args(kind)[1]
    return kind


def _suggest(keys: _KeyPath) -> str:
    section = _section_at(keys[:-1])
    key = keys[-1].lower()
    known = list(section.model_fields)
    if re.search(r"[:=]", key):
        return "Write 'key: value', with a space after the colon"
    elsewhere = [other for scope in (section, Settings) for other in _fixed_key_paths(scope) if other[-1] == key]
    if key not in known and elsewhere:
        homes = dict.fromkeys(f"under {other[0]}" if other[1:] else "at the top level" for other in elsewhere)
        return f"It belongs {' or '.join(homes)}: check the indentation"
    if near := difflib.get_close_matches(key, known, 1):
        return f"Did you mean {near[0]}?"
    return f"The keys here are {', '.join(known)}"


def _explain(error: ValidationError, origins: dict[_KeyPath, str]) -> str:
    # A misspelt key also makes the correct key missing, so unknown keys are reported first.
    first = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
    keys = tuple(key for key in first["loc"] if isinstance(key, str) and key != "[key]")
    cause = first.get("ctx", {}).get("error")
    if isinstance(cause, BadSetting):
        keys = (cause.name,)
    if first["type"] == "extra_forbidden":
        problem = f"unknown key. {_suggest(keys)}"
    elif first["type"] in ("model_type", "dict_type"):
        problem = "is a section. Put 'key: value' lines under it, indented"
    elif first["type"] == "missing":
        problem = "is missing. Add it"
    elif first["type"].startswith("bool_"):
        problem = "must be true or false"
    elif first["type"] == "literal_error":
        problem = f"must be {first['ctx']['expected']}, not {first['input']!a:.60}"
    else:
        problem = str(cause or first["msg"].replace("Input should", "must"))
    origin = next((origins[keys[:end]] for end in range(len(keys), 0, -1) if keys[:end] in origins), "settings")
    return f"{origin}: {_dotted(keys)}: {problem}"
