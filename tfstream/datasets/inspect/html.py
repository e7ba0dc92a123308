"""One HTML page about a stream, a dataset or files. It has no script, and loads nothing."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator
from datetime import datetime, timezone
from typing import Any

import numpy as np

from tfstream.client.stats import FieldStats
from tfstream.datasets.inspect import charts
from tfstream.datasets.inspect.charts import number, text
from tfstream.datasets.inspect.preview import Preview
from tfstream.datasets.inspect.summary import Summary
from tfstream.schema.batch import Array
from tfstream.schema.encoding_table import IMAGES
from tfstream.schema.field import Field, is_text
from tfstream.text import size_text

_DRAWN_FIELDS = 200  # the others are only listed
_DRAWN_VALUES = 200_000
_THUMBNAILS = 10
_COMMON_VALUES = 6
_MOST_ROWS = 50

_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; --ink: #1c2330; --soft: #5c6678; --line: #dde1e8; --mark: #3569c8; --bad: #b3261e }
@media (prefers-color-scheme: dark) {
  :root { --ink: #e3e7ee; --soft: #9aa4b5; --line: #343b48; --mark: #7aa5f0; --bad: #ff8a80 } }
body { font: 14px/1.45 system-ui, sans-serif; color: var(--ink); max-width: 1040px; margin: 24px auto; padding: 0 20px;
  overflow-wrap: anywhere }
h1 { font-size: 24px; margin: 0 } h2 { font-size: 16px; margin: 22px 0 6px } h3 { font-size: 14px; margin: 0 }
p { margin: 2px 0; white-space: pre-line } .soft, figcaption, .ends, th { color: var(--soft) }
.bad { color: var(--bad); font-weight: 600 } code, pre { font: 12px/1.45 ui-monospace, monospace }
pre { overflow-x: auto; border: 1px solid var(--line); padding: 10px }
.row { display: grid; grid-template-columns: repeat(3, minmax(0, 1fr)); gap: 6px 28px; padding: 10px 0;
  border-top: 1px solid var(--line) }
@media (max-width: 700px) { .row { grid-template-columns: minmax(0, 1fr) } }
figure { margin: 0; font-size: 12px } .ends { display: flex; justify-content: space-between; gap: 12px }
svg { display: block; width: 100%; height: 52px; border-bottom: 1px solid var(--soft) } rect { fill: var(--mark) }
path { stroke: var(--mark); stroke-width: 3; stroke-linecap: round; opacity: .6; vector-effect: non-scaling-stroke }
.images { grid-column: 1 / -1; display: flex; flex-wrap: wrap; gap: 6px }
img { height: 80px; max-width: 240px; object-fit: contain; image-rendering: pixelated; outline: 1px solid var(--line) }
table { border-collapse: collapse; align-self: start } td, th { text-align: left; padding: 0 18px 0 0 }
th { font-weight: 400 } td + td { white-space: nowrap } .row table { font-size: 12px }
</style>
"""


def page(summary: Summary, preview: Preview) -> str:
    return _HEAD + "\n".join(_parts(summary, preview)) + "\n</html>\n"


def _parts(summary: Summary, preview: Preview) -> Iterator[str]:
    facts = summary.facts
    where = facts.get("source") or facts.get("folder")
    yield f"<title>{text(summary.title)}</title><h1>{text(summary.title)}</h1>"
    yield f"<p>{facts['samples']:,} samples in {size_text(facts['bytes'])}{f', at {text(where)}' if where else ''}</p>"
    yield f"<p>{text(facts.get('description', ''))}</p>"
    yield from (f"<p class=bad>{text(problem)}</p>" for problem in summary.problems[:_MOST_ROWS])
    yield from (f"<p class=soft>{text(note)}</p>" for note in preview.notes)
    if preview.times:
        yield _arrivals(preview)
    if preview.lengths:
        yield from _episodes(preview)
    if summary.schema is not None:
        read = "all" if len(preview.places) == facts["samples"] else f"a random {len(preview.places):,}"
        guess = ". There is no schema, so this one is a suggestion" if facts.get("suggested") else ""
        yield f"<h2>Fields</h2><p class=soft>From {read} of the samples{guess}.</p>"
        if facts["kind"] == "stream" and read != "all":
            yield "<p class=soft>A NaN may hide in the others. <code>tfstream stats</code> checks every sample.</p>"
        place = "offset" if facts["kind"] == "stream" else "record"
        for count, (key, field) in enumerate(summary.schema.fields.items()):
            values = preview.values.get(key, []) if count < _DRAWN_FIELDS else []
            places = preview.own_places.get(key, preview.places)
            yield f"<section class=row>{_field(key, field, values, places, place)}</section>"
    elif facts.get("message") in ("sequence", "opaque"):
        yield "<p>The records are not Examples, so they have no fields to draw.</p>"
    for part in ("context", "feature_lists"):
        if facts.get(part):
            yield f"<h2>{part}</h2>{_table(['key', 'kind'], list(facts[part].items()))}"
    part = next(part for part in ("splits", "shards", "files") if part in facts)
    entries = facts[part].items() if part == "splits" else [(entry["path"], entry) for entry in facts[part]]
    rows = [(name, f"{entry['samples']:,}", size_text(entry["bytes"])) for name, entry in entries]
    yield f"<h2>{part.title()}</h2>{_table(['name', 'samples', 'size'], rows)}"
    if facts["tensorflow"]:
        yield f"<h2>In TensorFlow</h2><pre>{text(facts['tensorflow'], 1 << 20)}</pre>"


def _arrivals(preview: Preview) -> str:
    seconds = (preview.times[1] - preview.times[0]) / 1e9
    moments = [datetime.fromtimestamp(time / 1e9, timezone.utc) for time in preview.times]
    names = [m.isoformat(" ", "seconds" if seconds >= 1 else "milliseconds")[:-6] + " UTC" for m in moments]
    title = f"Up to {max(preview.arrivals):,} samples in {number(seconds)} s"
    chart = charts.figure(title, charts.bars(preview.arrivals, names[:-1]), names[0], names[-1])
    return f"<h2>Samples over time</h2>{chart}"


def _episodes(preview: Preview) -> Iterator[str]:
    lengths = np.array(preview.lengths)
    returns = np.array(preview.returns)
    yield f"<h2>Episodes</h2><section class=row><div><h3>length</h3><p>{len(lengths):,} complete episodes</p>"
    yield f"{_statistics(lengths)}</div>{charts.histogram('steps', lengths)}</section>"
    if len(returns):
        yield f"<section class=row><div><h3>return</h3><p>{len(returns):,} episodes</p>{_statistics(returns)}</div>"
        yield charts.histogram("sum of rewards", returns[np.isfinite(returns)])
        if preview.times:
            order = np.random.default_rng(0).permutation(len(returns))
            yield charts.dots("in the order of ending", order, returns[order])
        yield "</section>"


def _field(key: str, field: Field, values: list[Any], places: list[int], place: str) -> str:
    """The cells of one field's row. `place` says what the numbers in `places` are: offsets or records."""
    kind = f"{field.dtype.name}{list(field.shape) if field.shape else ''} {field.encoding or ''}"
    about = f"<h3>{text(key)}</h3><code>{text(kind)}</code><p class=soft>{text(field.doc)}</p>"
    if not values:
        return f"<div>{about}</div>"
    thumbnails = ""
    if not is_text(field) or field.encoding in IMAGES:
        shown = sorted(zip(places[:_THUMBNAILS], range(_THUMBNAILS), strict=False))
        thumbnails = "".join(charts.thumbnail(field, values[n], f"{place} {at}") for at, n in shown)
        thumbnails = thumbnails and f"<div class=images>{thumbnails}</div>"
    if is_text(field):
        strings = [item for value in values for item in _strings(value)]
        sizes = np.array(list(map(len, strings)), np.int64)
        common = "" if field.encoding in IMAGES else _most_common(collections.Counter(strings), repr)
        return f"<div>{about}</div>{charts.histogram('length', sizes)}{common}{thumbnails}"
    each = [_numbers(value) for value in values]
    flat = np.concatenate([part for part in each if part.size] or each)
    drawn = flat if flat.size <= _DRAWN_VALUES else np.random.default_rng(0).choice(flat, _DRAWN_VALUES)
    title = "magnitudes" if field.dtype.kind == "c" else "values"
    figures = charts.histogram(title, drawn[np.isfinite(drawn)])
    if labels := field.labels:
        counts = collections.Counter(drawn.tolist())
        figures += _most_common(counts, lambda n: labels[n] if 0 <= n < len(labels) else f"no label ({n})")
    else:
        with np.errstate(all="ignore"):
            means = np.array([part.mean(dtype=np.float64) if part.size else np.nan for part in each])
        figures += charts.dots(f"{'mean ' if field.shape else ''}by {place}", np.array(places), means)
    return f"<div>{about}{_statistics(flat)}</div>{figures}{thumbnails}"


def _statistics(values: Array) -> str:
    stats = FieldStats(Field(values.dtype))
    stats.add(values, np.arange(len(values)))
    faults = ""
    if values.dtype.kind == "f":
        nans = int(np.isnan(values).sum())
        style = "bad" if stats.nans else "soft"
        faults = f"<p class={style}>{nans:,} NaN, {stats.nans - nans:,} infinite, of {values.size:,}</p>"
    if not stats.finite:
        return faults or "<p>no values</p>"
    return f"<p>{number(stats.min)} to {number(stats.max)}, mean {number(stats.mean)}</p>{faults}"


def _most_common(counts: collections.Counter[Any], name: Any) -> str:
    rows = [(name(value)[:120], f"{count:,}") for value, count in counts.most_common(_COMMON_VALUES)]
    return _table([f"{len(counts):,} distinct", "count"], rows)


def _table(head: list[str], rows: list[Any]) -> str:
    if len(rows) > _MOST_ROWS:
        rows = [*rows[: _MOST_ROWS // 2], [f"and {len(rows) - _MOST_ROWS:,} more"], *rows[-_MOST_ROWS // 2 :]]
    body = "".join("<tr>" + "".join(f"<td>{text(cell)}</td>" for cell in row) + "</tr>" for row in rows)
    return f"<table><tr>{''.join(f'<th>{text(cell)}</th>' for cell in head)}</tr>{body}</table>"


def _strings(value: Any) -> Iterator[bytes | str]:
    if isinstance(value, np.ndarray):
        return itertools.chain.from_iterable(map(_strings, value.flat))
    return iter([value])


def _numbers(value: Any) -> Array:
    """A value's numbers in one row, in a real dtype that numpy can compare."""
    array = np.ravel(value)
    if array.dtype == object:
        return np.concatenate([_numbers(item) for item in array] or [np.empty(0)])
    if array.dtype.kind in "mM":
        return array.view(np.int64)
    if array.dtype.kind == "c":
        with np.errstate(all="ignore"):
            return np.asarray(np.abs(array))
    return array if array.dtype.kind in "biu" or array.dtype.itemsize > 2 else array.astype(np.float32)
