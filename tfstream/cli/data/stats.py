"""`tfstream stats`."""

from __future__ import annotations

import contextlib
import math
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any

import click
import numpy as np

from tfstream.cli.data.tail import brief, jsonable
from tfstream.cli.locations import StreamLocation, locate
from tfstream.cli.options import comma_list, json_option, keys_option, parsed_by
from tfstream.cli.printing import echo, echo_json, table
from tfstream.client.stats import FieldStats
from tfstream.client.stats.live import LiveStats
from tfstream.client.stats.stalls import SMALL_FIELD, Stall
from tfstream.client.stream import Stream
from tfstream.schema.field import Field
from tfstream.schema.schema import Schema

_TIMEOUT = 3.0
_INTERVAL = 1.0
_JSON_ELEMENTS = 4096
_NAMED_ELEMENTS = 6
_FIGURES = ("min", "max", "mean", "std")


@click.command("stats")
@click.argument("arguments", metavar="SOURCE STREAM", nargs=-1, required=True)
@click.option(
    "--fields",
    metavar="KEY,...",
    callback=parsed_by(comma_list),
    help="Only these fields, with a row for each element of a small one.",
)
@click.option("--where", metavar="CONDITION", help="Only the samples that this selects.")
@click.option("-f", "--follow", is_flag=True, help="Watch the newest samples, and mark values that stop changing.")
@keys_option()
@json_option("Print JSON, with figures for each element; with --follow, one line each second.")
def command(
    arguments: tuple[str, ...],
    fields: list[str] | None,
    where: str | None,
    follow: bool,
    keys: str | None,
    as_json: bool,
) -> None:
    """Show each field's range, mean and deviation over every sample, and where its first NaN or infinity is.

    SOURCE is a reader address, a root or an archive's URL. NaNs and infinities are counted, and left out of the other
    figures.
    """
    location = locate(arguments, keys, _TIMEOUT)
    if not isinstance(location, StreamLocation):
        raise click.UsageError("give a source and the name of a stream. `tfstream convert` makes a stream of files")
    if follow:
        with contextlib.suppress(KeyboardInterrupt):
            _follow(location, fields, where, keys, as_json)
        return
    with Stream(location.source, location.name, keys=keys) as stream:
        stats = stream.stats(fields, where)
        schema = Schema.of(stream.schema)
    if as_json:
        echo_json({key: _as_json(field_stats) for key, field_stats in stats.items()})
    elif stats:
        echo(*_table({key: schema.fields[key] for key in stats}, stats, fields is not None))
    else:
        echo("None of these fields holds numbers")


def _follow(at: StreamLocation, fields: list[str] | None, where: str | None, keys: str | None, as_json: bool) -> None:
    with contextlib.closing(LiveStats(at.source, at.name, fields, where, keys)) as live:
        while not live.finished:
            began = time.monotonic()
            before = live.count
            live.read_for(_INTERVAL)
            rate = (live.count - before) / (time.monotonic() - began)
            stalls = live.stalls()
            if as_json:
                echo_json({"samples": live.count, "rate": rate, "fields": _live_json(live, stalls)}, None)
                continue
            if sys.stdout.isatty():
                click.clear()
            echo(
                _headline(at.name, live, rate),
                *_table(live.fields, live.stats, fields is not None, live.last, stalls),
                "",
            )


def _headline(name: str, live: LiveStats, rate: float) -> str:
    if live.offsets is None:
        return f"{name}: waiting for samples"
    quiet = time.monotonic() - live.heard
    pace = "finished" if live.finished else f"{rate:,.0f} a second" if rate else f"NO SAMPLE for {quiet:.0f} s"
    return f"{name}: {live.count:,} samples at offsets {live.offsets[0]} to {live.offsets[1]}, {pace}"


def _table(
    fields: Mapping[str, Field],
    stats: Mapping[str, FieldStats],
    by_element: bool,
    last: Mapping[str, Any] | None = None,
    stalls: Mapping[str, Stall] | None = None,
) -> Iterator[str]:
    rows: list[list[object]] = [["FIELD", "TYPE", "SAMPLES", "MIN", "MAX", "MEAN", "STD", "NAN/INF", "LAST", "NOTES"]]
    for key, field in fields.items():
        kind = f"{field.dtype.name}{list(field.shape) if field.shape else ''}"
        latest = brief(last[key])[:40] if last else ""
        notes = [_stall_note(stalls[key], field)] if stalls and key in stalls else []
        if (own := stats.get(key)) is None:
            rows.append([key, kind, *["-"] * 6, latest, *(notes or [""])])
            continue
        whole = own.pooled()
        figures = [_figure(getattr(whole, name)) for name in _FIGURES]
        rows.append([key, kind, f"{own.count:,}", *figures, f"{own.nans:,}", latest, "; ".join(notes + _notes(own))])
        if by_element and 1 < math.prod(own.shape) <= SMALL_FIELD:
            each = [getattr(own, name) for name in _FIGURES]
            for index in np.ndindex(own.shape):
                figures = [_figure(values[index]) for values in each]
                rows.append([f"  {list(index)}", "", "", *figures, f"{_nans_by_element(own)[index]:,}", "", ""])
    if len(rows) > 1:
        yield from table(rows if last else [row[:8] + row[9:] for row in rows], right=range(2, 8))


def _figure(value: Any) -> str:
    return "-" if value != value else f"{value:.6g}" if isinstance(value, np.floating) else str(value)


def _nans_by_element(stats: FieldStats) -> Any:
    finite = np.asarray(stats.finite)
    return (finite.sum() + stats.nans) // max(1, finite.size) - finite


def _notes(stats: FieldStats) -> list[str]:
    notes = []
    if stats.first_nan is not None:
        notes.append(f"FIRST NaN or infinity at offset {stats.first_nan}{_naming(_nans_by_element(stats) > 0)}")
    constant = np.asarray(stats.min == stats.max)
    if stats.count > 1 and constant.any() and (constant.all() or constant.size <= SMALL_FIELD):
        notes.append(f"constant{_naming(constant)}")
    return notes


def _stall_note(stall: Stall, field: Field) -> str:
    marked = np.zeros([n or 0 for n in field.shape] if stall.elements else (), bool)
    marked.flat[stall.elements or 0] = True
    episode = "" if stall.episode is None else f", in episode {stall.episode}"
    return f"STOPPED changing at offset {stall.since}{_naming(marked)}{episode}"


def _naming(marked: Any) -> str:
    """Names the marked elements, unless all are marked."""
    if np.all(marked):
        return ""
    places = np.argwhere(marked)
    more = f" and {len(places) - _NAMED_ELEMENTS:,} more" if len(places) > _NAMED_ELEMENTS else ""
    return f" in {' '.join(map(str, places[:_NAMED_ELEMENTS].tolist()))}{more}"


def _as_json(stats: FieldStats, most: int = _JSON_ELEMENTS) -> Any:
    """A large field's figures are pooled: for each channel if its last axis is short, and otherwise into one."""
    if math.prod(stats.shape) > most:
        stats = stats.pooled(keep=-1 if stats.shape[-1] <= 4 else ())
    return jsonable({name: getattr(stats, name) for name in ("count", *_FIGURES, "nans", "first_nan")})


def _live_json(live: LiveStats, stalls: Mapping[str, Stall]) -> dict[str, Any]:
    return {
        key: {
            **(_as_json(live.stats[key], SMALL_FIELD) if key in live.stats else {}),
            "stopped_at": stalls[key].since if key in stalls else None,
        }
        for key in live.fields
    }
