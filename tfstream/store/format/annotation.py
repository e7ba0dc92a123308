"""An annotation as it is stored: a record with an episode's id, and its values as a JSON object.

A stream's annotations are a stream of their own, in the folder `ANNOTATIONS`. Nothing in it is ever deleted.
"""

from __future__ import annotations

import hashlib
import json
import keyword
import unicodedata
from collections.abc import Mapping

from tfstream import limits
from tfstream.errors import BadArgument, StorageError
from tfstream.schema.field import Field
from tfstream.schema.schema import Schema
from tfstream.store.format.journal import IDENTITY_BYTES

Value = bool | int | float | str | None
"""None removes a name."""

Annotation = tuple[int, dict[str, Value]]
"""An episode's id, as the signed integer of the same 64 bits, and its new values."""

SCHEMA = Schema.of({"episode_id": Field("int64"), "values": Field(str)})

FACTS = ("id", "episode_id", "length", "complete", "terminated", "total_reward", "hash", "started")
"""What an episode has without annotations, so no annotation may have these names."""


def identity_for(stream_identity: bytes) -> bytes:
    """The identity of a stream's annotations. It ties them to the stream, so they are never taken for another's."""
    return hashlib.blake2b(stream_identity, digest_size=IDENTITY_BYTES).digest()


def foreign(place: object) -> StorageError:
    return StorageError(f"{place} holds the annotations of an earlier stream of this name. Move that folder away")


def dumps(values: Mapping[str, Value]) -> str:
    """The stored form of the values. Raises `BadArgument` for any that cannot be stored."""
    if len(values) > limits.ANNOTATION_NAMES:
        raise BadArgument(f"an annotation has {len(values)} names, over the limit of {limits.ANNOTATION_NAMES}")
    for name, value in values.items():
        _check_name(name)
        if isinstance(value, str):
            _check_text(f"the annotation {name}", value)
        elif isinstance(value, int) and not -(2**63) <= value < 2**64:
            raise BadArgument(f"the annotation {name} is an integer of over 64 bits. Store it as a float or a string")
        elif not isinstance(value, int | float | None):
            raise BadArgument(
                f"the annotation {name} is a {type(value).__name__}. It must be one number, bool or string, "
                "or None to remove it"
            )
    return json.dumps(values, ensure_ascii=False, separators=(",", ":"))


def loads(text: str) -> dict[str, Value]:
    try:
        values = json.loads(text)
    except (ValueError, RecursionError):
        values = None
    if not isinstance(values, dict):
        raise BadArgument(f"an annotation's values must be a JSON object, got {text!r:.80}")
    return values


def _check_name(name: str) -> None:
    _check_text("an annotation's name", name)
    # Python's parser normalizes the names in a condition, so one in another form could never be matched.
    if not name.isidentifier() or keyword.iskeyword(name) or not unicodedata.is_normalized("NFKC", name):
        raise BadArgument(
            f"{name!r:.80} cannot name an annotation, since a condition could not say episode.{name:.80}. "
            "Use letters, digits and '_', no digit first, and no keyword of Python"
        )
    if name in FACTS:
        raise BadArgument(f"{name} is a fact of every episode, and cannot be annotated. Choose another name")


def _check_text(what: str, text: str) -> None:
    try:
        size = len(text[: limits.ANNOTATION_BYTES + 1].encode())
    except UnicodeEncodeError:
        raise BadArgument(f"{what} is not valid Unicode: {text!a:.80}") from None
    if size > limits.ANNOTATION_BYTES:
        raise BadArgument(f"{what} is over the limit of {limits.ANNOTATION_BYTES} bytes. Store longer text elsewhere")
