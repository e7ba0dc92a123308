"""`tfstream tail`."""

from __future__ import annotations

import base64
import contextlib
import itertools
import math
from collections import deque
from collections.abc import Iterator
from typing import Any

import click
import numpy as np

from tfstream import tfrecord
from tfstream.cli.locations import StreamLocation, locate
from tfstream.cli.options import json_option, keys_option
from tfstream.cli.printing import echo, echo_json
from tfstream.client.reader.reader import Reader
from tfstream.client.selection.condition import Condition
from tfstream.client.selection.selector import Selector
from tfstream.client.sources.feed import Feed
from tfstream.client.sources.opening import PATIENCE
from tfstream.client.sources.source_set import SourceSet
from tfstream.errors import Error, SchemaError
from tfstream.schema import tree
from tfstream.store.state import StreamState
from tfstream.tfrecord import untyped

_SHOWN_VALUES = 8
_SHOWN_CHARACTERS = 60
_TIMEOUT = 3.0
_SEARCHED_AT_ONCE = 1 << 20

NumberedSamples = Iterator[tuple[int, Any]]


@click.command("tail")
@click.argument("arguments", metavar="SOURCE STREAM | FILE...", nargs=-1, required=True)
@click.option("-n", "--count", type=click.IntRange(0), default=10, help="How many of the last samples to show.")
@click.option("-f", "--follow", is_flag=True, help="Go on with new samples, until the stream is finished.")
@click.option("--fields", metavar="KEY,...", help="Show only these fields.")
@click.option("--where", metavar="CONDITION", help="Show only the samples of a stream that this selects.")
@keys_option()
@json_option("One JSON object for each sample, with every value in full.")
def command(
    arguments: tuple[str, ...],
    count: int,
    follow: bool,
    fields: str | None,
    where: str | None,
    keys: str | None,
    as_json: bool,
) -> None:
    """Show the last samples of a stream, or of any TFRecord files.

    SOURCE is a reader address, a root or an archive's URL. In JSON, bytes are {"base64": ...}, and NaN and the
    infinities are strings.
    """
    location = locate(arguments, keys, _TIMEOUT)
    chosen = [key.strip() for key in fields.split(",")] if fields else None
    if isinstance(location, StreamLocation):
        samples = _of_stream(location, count, follow, chosen, where, keys)
    elif follow:
        raise click.UsageError("only a stream can be followed, not a file")
    elif where is not None:
        raise click.UsageError("--where is only for a stream, not for files")
    else:
        samples = _of_files(location if isinstance(location, list) else arguments, count, chosen)
    with contextlib.suppress(KeyboardInterrupt) if follow else contextlib.nullcontext():
        for number, sample in samples:
            if as_json:
                echo_json({"offset": number, "sample": jsonable(sample)}, None)
            else:
                shown = (f"{tree.key_of(path)}={brief(value)}" for path, value in _leaves(sample))
                echo("  ".join([f"{number}:", *shown]))


def _of_stream(
    stream: StreamLocation, count: int, follow: bool, fields: list[str] | None, where: str | None, keys: str | None
) -> NumberedSamples:
    condition = Condition.parse(where)
    with contextlib.closing(SourceSet(stream.source, stream.name, None, keys, None, _TIMEOUT)) as sources:
        state = sources.all[0].refresh()
        if state is None and not follow:
            raise sources.missing()
        start = 0 if state is None else _start_of_last(sources.all[0], state, condition, count)
    stop = None if follow or state is None else state.end
    options: dict[str, Any] = {"fields": fields, "keys": keys, "timeout": None if follow else PATIENCE}
    with Reader(stream.source, stream.name, start=start, stop=stop, where=where, on_gap="skip", **options) as reader:
        for batch in reader:
            columns = list(tree.leaves(batch))
            for row, offset in enumerate(batch.offsets.tolist()):
                yield offset, tree.build((path, c if tree.is_branch(c) else c[row]) for path, c in columns)


def _start_of_last(feed: Feed, state: StreamState, condition: Condition | None, count: int) -> int:
    """The offset from which the last `count` selected samples follow. It searches back from the end."""
    if condition is None or not count:
        return max(state.first, state.end - count)
    selector = Selector(feed)
    start = stop = state.end
    span = count
    while count and stop > state.first:
        offsets = selector.select(condition, max(state.first, stop - span), stop, state.end)[-count:]
        start = int(offsets[0]) if len(offsets) else start
        count -= len(offsets)
        stop -= span
        span = min(4 * span, _SEARCHED_AT_ONCE)
    if selector.judged and not selector.selected:
        echo(selector.explain(), err=True)
    return start


def _of_files(paths: Any, count: int, fields: list[str] | None) -> NumberedSamples:
    """Reads every file from its start, because a compressed file cannot be read from its end."""
    last: deque[tuple[int, Any]] = deque(maxlen=count)
    failure = None
    try:
        last.extend(enumerate(_all_samples(paths)))
    except Error as error:
        failure = error  # raised after the samples before the damage have been shown
    if fields is not None and last:
        known = {key for _, sample in last for path, _ in _leaves(sample) for key in _groups(path)}
        if unknown := [key for key in fields if key not in known]:
            raise SchemaError(f"{', '.join(unknown)}: no such field. The fields are {', '.join(sorted(known)):.1000}")
    for number, sample in last:
        kept = [(path, value) for path, value in _leaves(sample) if fields is None or _groups(path) & set(fields)]
        yield number, tree.build(kept)
    if failure is not None:
        raise failure


def _all_samples(paths: Any) -> Iterator[Any]:
    first = list(itertools.islice(tfrecord.records(paths), 1))
    kind = untyped.message_of(memoryview(first[0])) if first else "example"
    if kind == "opaque":
        return ({"payload": payload} for payload in tfrecord.records(paths))
    if kind == "sequence":
        return ({"context": context, "feature_lists": lists} for context, lists in tfrecord.read_sequences(paths))
    return tfrecord.read(paths)


def _leaves(sample: dict[str, Any]) -> Iterator[tuple[tree.Path, Any]]:
    # Other people's files may have a feature whose key is empty.
    return tree.leaves({key or '""': value for key, value in sample.items()})


def _groups(path: tree.Path) -> set[str]:
    """The keys that select this field: its own, and that of each group above it."""
    return {tree.key_of(path[: depth + 1]) for depth in range(len(path))}


def brief(value: Any) -> str:
    if isinstance(value, (bytes, str)):
        cut = f"... ({len(value)} long)" if len(value) > _SHOWN_CHARACTERS else ""
        return f"{value[:_SHOWN_CHARACTERS]!r}{cut}"
    if isinstance(value, list) or np.ndim(value):
        if len(value) <= _SHOWN_VALUES and (isinstance(value, list) or value.size <= _SHOWN_VALUES):
            return f"[{' '.join(map(brief, value))}]"
        if isinstance(value, list):
            return f"[{brief(value[0])} ... ({len(value)} steps)]"
        first = " ".join(map(brief, value.flat[:3]))
        return f"{value.dtype.name}{list(value.shape)}({first} ...)"
    return f"{value:.5g}" if isinstance(value, (float, np.floating)) else str(value)


def jsonable(value: Any) -> Any:
    """`value` in the types that JSON has."""
    if isinstance(value, (np.ndarray, np.generic)):
        kind = value.dtype.kind
        return jsonable((value.astype(str) if kind in "mM" else value.astype(float) if kind == "V" else value).tolist())
    if isinstance(value, dict):
        return {key: jsonable(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [jsonable(item) for item in value]
    if isinstance(value, bytes):
        return {"base64": base64.b64encode(value).decode()}
    if isinstance(value, complex):
        return {"real": jsonable(value.real), "imag": jsonable(value.imag)}
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
