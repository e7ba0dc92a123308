"""A number in [0, 1) for an id or a name, which looks random and depends on nothing else.

Users' test sets depend on these exact numbers, so they can never change.
"""

from __future__ import annotations

import hashlib

import numpy as np

from tfstream.schema.batch import Array


def unit_hash(keys: Array, seed: int = 0) -> Array:
    """A float64 for each key. Keys are integers of any width, or `str` or `bytes` objects."""
    if keys.dtype.kind in "iu":
        words = keys.astype(np.uint64)
    else:
        words = np.array([_digest(key) for key in keys.tolist()], np.uint64)
    mixed = mix(mix(words) ^ np.uint64(_digest(str(seed))))
    result: Array = (mixed >> np.uint64(11)) / 2.0**53
    return result


def _digest(text: str | bytes) -> int:
    data = text.encode() if isinstance(text, str) else text
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little")


def mix(words: Array) -> Array:
    """The output function of SplitMix64."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    result: Array = words ^ (words >> np.uint64(31))
    return result
