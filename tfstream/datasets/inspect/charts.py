"""Charts as inline SVG, and thumbnails as inline PNG. Every text that goes in is escaped here."""

from __future__ import annotations

import base64
import html
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfstream.errors import CorruptionError, SchemaError
from tfstream.schema.batch import Array
from tfstream.schema.encoding_table import IMAGES, encoding_of
from tfstream.schema.field import Field

_BINS = 40
_DOTS = 400
_THUMBNAIL = 128  # pixels, on the longer side


def text(value: object, most: int = 2000) -> str:
    """`value` as HTML text. Invisible characters, and those that change the text's direction, are escaped."""
    whole = str(value)
    shown = "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in whole[:most])
    return html.escape(shown) + "…" * (len(whole) > most)


def number(value: Any) -> str:
    return f"{int(value):,}" if isinstance(value, int | np.integer | np.bool_) else f"{float(value):.4g}"


def figure(title: str, drawing: str, left: str, right: str) -> str:
    ends = f"<div class=ends><span>{text(left)}</span><span>{text(right)}</span></div>"
    return f"<figure><figcaption>{text(title)}</figcaption>{drawing}{ends}</figure>"


def bars(counts: Sequence[int], names: Sequence[str]) -> str:
    """A bar chart with a tooltip on each bar. Any count above zero gets a visible height."""
    most = max(*counts, 1)
    shapes = [
        f'<rect x="{n + 0.06:.2f}" width=".88" y="{100 - height:.1f}" height="{height:.1f}">'
        f"<title>{text(name)}: {count:,}</title></rect>"
        for n, (count, name) in enumerate(zip(counts, names, strict=True))
        if (height := count and max(100 * count / most, 2))
    ]
    return _svg(len(counts), "".join(shapes))


def histogram(title: str, values: Array) -> str:
    """`values` must be finite. Integers get bins of a whole width, so that each bin covers equally many integers."""
    if not values.size:
        return ""
    low = values.min()
    high = values.max()
    if values.dtype.kind in "biu":
        width = (int(high) - int(low)) // _BINS + 1
        places = ((values.astype(np.uint64) - np.uint64(int(low) % 2**64)) // np.uint64(width)).astype(np.int64)
        starts = range(int(low), int(high) + 1, width)
        names = [number(start) + (f" to {number(start + width - 1)}" if width > 1 else "") for start in starts]
    else:
        places = np.minimum(_scaled(values) * _BINS, _BINS - 1).astype(np.int64)
        edges = [number(float(low) * (1 - n / _BINS) + float(high) * (n / _BINS)) for n in range(_BINS + 1)]
        names = [f"{edges[n]} to {edges[n + 1]}" for n in range(_BINS)]
    return figure(title, bars(np.bincount(places, minlength=len(names)).tolist(), names), number(low), number(high))


def dots(title: str, places: Array, values: Array) -> str:
    """A scatter plot of the first few hundred values over their places."""
    finite = np.isfinite(values)
    places = places[finite]
    values = values[finite]
    if len(values) < 2:
        return ""
    xs = 1 + 98 * _scaled(places)
    ys = 96 - 92 * _scaled(values)
    path = "".join(f"M{x:.1f} {y:.1f}h.01" for x, y in zip(xs[:_DOTS], ys[:_DOTS], strict=True))
    title += f": {number(values.min())} to {number(values.max())}"
    return figure(title, _svg(100, f'<path d="{path}"/>'), number(places.min()), number(places.max()))


def thumbnail(field: Field, value: Any, title: str) -> str:
    """Empty unless the value looks like an image. Of a stack of frames, the first is shown."""
    try:
        if isinstance(value, bytes):
            deep = field.encoding == "png" and value[24:25] == b"\x10"
            encoded = Field("uint16" if deep else "uint8", (None, None, None), encoding=field.encoding or "png")
            value = encoding_of(encoded).unpack(encoded, value, encoded.shape)
        pixels = _frame(np.asarray(value), 1 if field.encoding in IMAGES else 8 if field.dtype == np.uint8 else 16)
        if pixels is None:
            return ""
        stride = -(-max(pixels.shape[:2]) // _THUMBNAIL)
        pixels = pixels[::stride, ::stride]
        if pixels.dtype != np.uint8:
            pixels = (255 * _scaled(np.nan_to_num(pixels.astype(np.float64), posinf=0, neginf=0))).astype(np.uint8)
        png = Field("uint8", pixels.shape, encoding="png")
        data = encoding_of(png).pack(png, pixels)
    except (SchemaError, CorruptionError) as error:
        return f"<span class=bad>{text(title)}: {text(error)}</span>" if field.encoding in IMAGES else ""
    return (
        f'<img alt="{text(title)}" title="{text(title)}" src="data:image/png;base64,{base64.b64encode(data).decode()}">'
    )


def _frame(array: Array, least: int) -> Array | None:
    """The first image in an array, with its channels last. None if it has none whose sides are at least `least`."""
    if array.ndim < 2 or array.dtype.kind not in "biuf" or not array.size:
        return None
    if array.ndim > 2 and array.shape[-1] > 4 and array.shape[-3] == 3:
        array = np.moveaxis(array, -3, -1)
    elif array.ndim == 2 or array.shape[-1] > 4:
        array = array[..., None]
    frame: Array = array[(0,) * (array.ndim - 3)]
    return frame if min(frame.shape[:2]) >= least else None


def _scaled(values: Array) -> Array:
    """The values, scaled to run from 0 to 1. They are divided first, because max - min could overflow."""
    small = values.astype(np.float64)
    small /= np.abs(small).max() or 1
    span = small.max() - small.min()
    result: Array = (small - small.min()) / span if span else np.full(small.shape, 0.5)
    return result


def _svg(width: int, shapes: str) -> str:
    return f'<svg role="img" viewBox="0 0 {width} 100" preserveAspectRatio="none">{shapes}</svg>'
