"""What each field is drawn as. Its dtype and shape decide, and where they leave it open, its key and one value.

Rerun never parses a key or a value: entity paths are made of safe characters, and text is logged as plain text.
"""

from __future__ import annotations

import io
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import rerun as rr
import rerun.blueprint as rrb
from PIL import Image

from tfstream.schema.batch import Array
from tfstream.schema.encoding_table import IMAGES
from tfstream.schema.field import Field
from tfstream.text import printable

TIMELINE = "step"

# The most that is drawn of one value:
_CURVES = 64
_BARS = 2048
_POINTS = 1 << 16
_CELLS = 1 << 18
_PIXELS = 1 << 22
_CHARACTERS = 2000

_LOSSLESS_PIXELS = 128 * 128  # a larger picture is sent as JPEG
_LEAST_SIDE = 5  # of a picture. A shorter axis holds channels
_MOST_TILES = 8
_SIGNATURES = {b"\xff\xd8\xff": "image/jpeg", b"\x89PNG\r\n\x1a\n": "image/png"}
_COLOURS = [0x4E9BE6FF, 0xF28E2BFF, 0x59C15FFF, 0xE15759FF, 0xB583E0FF, 0x4DD0C8FF, 0xEDC948FF, 0xFF9DA7FF]


class Panel(ABC):
    """One field, and how to draw it."""

    kind: ClassVar[str]  # as users are told
    view_class: ClassVar[Callable[..., rrb.View]] = rrb.Spatial2DView
    is_frame: ClassVar[bool] = False

    def __init__(self, key: str, path: str, field: Field, example: Any) -> None:
        self.key = key
        self.path = path
        self.field = field
        self.example = example
        self.thinned = False  # only some elements of a value were drawn

    def view(self, **options: Any) -> rrb.View:
        return type(self).view_class(origin=self.path, contents="$origin", name=printable(self.key), **options)

    def describe(self, recording: rr.RecordingStream) -> None:  # noqa: B027
        """Logs what holds for all steps."""

    @abstractmethod
    def draw(self, recording: rr.RecordingStream, times: Array, values: Array) -> None:
        """Logs each value at its time."""

    @abstractmethod
    def cost(self) -> int:
        """About how many bytes a step adds to the recording."""


class FramePanel(Panel):
    """It is drawn value by value, so a live view draws fewer of its steps."""

    is_frame = True

    def draw(self, recording: rr.RecordingStream, times: Array, values: Array) -> None:
        for moment, value in zip(times.tolist(), values, strict=True):
            recording.set_time(TIMELINE, sequence=moment)
            recording.log(self.path, self.archetype(value) if len(value) and np.size(value) else _CLEAR)

    @abstractmethod
    def archetype(self, value: Any) -> rr.AsComponents:
        """One value, in Rerun's form."""

    def cost(self) -> int:
        batches = self.archetype(self.example).as_component_batches() if np.size(self.example) else []
        return 256 + sum(batch.as_arrow_array().nbytes for batch in batches)

    def _thin(self, array: Array, most: int, axes: int | None = None) -> Array:
        """Every nth element along the first `axes`, so that they hold `most` at most. Short axes stay whole."""
        sizes = array.shape[:axes]
        stride = 1
        strides = [1] * len(sizes)
        while math.prod(-(-size // each) for size, each in zip(sizes, strides, strict=True)) > most:
            stride += 1 + stride // 8
            strides = [1 if size < _LEAST_SIDE and stride < _LEAST_SIDE**2 else stride for size in sizes]
            self.thinned = True
        return array[tuple(slice(None, None, each) for each in strides)]


_CLEAR = rr.Clear(recursive=False)


class Curves(Panel):
    kind = "curves"
    view_class = rrb.TimeSeriesView

    def view(self, **options: Any) -> rrb.View:
        legend = rrb.PlotLegend(corner="LeftTop", visible=1 < math.prod(self._shape) <= len(_COLOURS))
        return super().view(plot_legend=legend, **options)

    def cost(self) -> int:
        return 32 + 8 * int(np.size(self.example))

    @property
    def _shape(self) -> tuple[int, ...]:
        return tuple(np.shape(self.example))

    def describe(self, recording: rr.RecordingStream) -> None:
        names = [str(list(index)) if index else printable(self.key) for index in np.ndindex(self._shape)]
        colours = np.resize(np.array(_COLOURS, np.uint32), len(names))
        recording.log(self.path, rr.SeriesLines(names=names, colors=colours, widths=1.5), static=True)

    def draw(self, recording: rr.RecordingStream, times: Array, values: Array) -> None:
        numbers = _real(values).astype(np.float64).reshape(len(times), -1)
        numbers[np.isinf(numbers)] = np.nan  # a gap in the curve
        columns = rr.Scalars.columns(scalars=numbers.ravel()).partition(np.full(len(times), numbers.shape[1]))
        recording.send_columns(self.path, [rr.TimeColumn(TIMELINE, sequence=times)], columns)


class Text(Panel):
    kind = "text"
    view_class = rrb.TextDocumentView

    def draw(self, recording: rr.RecordingStream, times: Array, values: Array) -> None:
        """Logs the first value, and each that differs from the one before."""
        texts = np.array([self._text(value) for value in values], object)
        changes = np.flatnonzero(np.append(True, texts[1:] != texts[:-1]))
        indexes = [rr.TimeColumn(TIMELINE, sequence=times[changes])]
        recording.send_columns(self.path, indexes, self._columns(texts[changes].tolist()))

    def _columns(self, texts: list[str]) -> rr.ComponentColumnList:
        return rr.TextDocument.columns(text=texts, media_type=["text/plain"] * len(texts))

    def cost(self) -> int:
        return 32 + len(self._text(self.example))

    def _text(self, value: Any) -> str:
        if isinstance(value, np.ndarray):
            text = "\n".join(map(self._text, value.flat[:_CURVES])) + "\n..." * (value.size > _CURVES)
        elif isinstance(value, bytes):
            text = value[: _CHARACTERS + 1].decode(errors="backslashreplace")
        elif (labels := self.field.labels) and 0 <= value < len(labels):
            text = labels[value]
        else:
            text = str(value)
        return "\n".join(map(printable, text[:_CHARACTERS].split("\n"))) + "..." * (len(text) > _CHARACTERS)


class States(Text):
    """A lane of coloured spans. All of them share one view."""

    kind = "states"

    def _columns(self, texts: list[str]) -> rr.ComponentColumnList:
        return rr.StateChange.columns(state=texts)


class ImageFile(FramePanel):
    kind = "camera"

    def archetype(self, value: bytes) -> rr.AsComponents:
        media_type = _media_type(value)
        return rr.EncodedImage(contents=value, media_type=media_type) if media_type else _CLEAR


class Camera(FramePanel):
    """A stack of frames or of cameras is laid side by side."""

    kind = "camera"

    def archetype(self, value: Array) -> rr.AsComponents:
        frames = _frames(value, self.field)
        if frames is None:
            return _CLEAR
        pixels = self._thin(np.hstack(list(frames)) if len(frames) > 1 else frames[0], _PIXELS, 2)
        if pixels.dtype != np.uint8:
            pixels = np.nan_to_num(_real(pixels).astype(np.float32), posinf=0, neginf=0)
            low = min(0.0, float(pixels.min()))
            high = float(pixels.max())
            high = max(high, 1 if low or high <= 2 else 255)
            pixels = (pixels * (255 / (high - low)) + (0.5 - 255 * low / (high - low))).astype(np.uint8)
        pixels = np.ascontiguousarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels[..., :3])
        if pixels.shape[0] * pixels.shape[1] <= _LOSSLESS_PIXELS * len(frames) or max(pixels.shape) > 65_500:
            return rr.Image(pixels)
        file = io.BytesIO()
        Image.fromarray(pixels).save(file, "jpeg", quality=90)
        return rr.EncodedImage(contents=file.getvalue(), media_type="image/jpeg")


class Depth(FramePanel):
    kind = "depth"

    def archetype(self, value: Array) -> rr.AsComponents:
        depth = self._thin(_real(_plane(value)), _CELLS)
        valid = depth[np.isfinite(depth) & (depth != 0)]  # sensors write 0 where they have no reading
        # Percentiles, so that a far background does not take the whole colour map.
        low, high = np.percentile(valid[:: len(valid) // 2000 + 1], [1, 95]) if len(valid) else (0, 1)
        return rr.DepthImage(depth, colormap="turbo", depth_range=[low, high if high > low else low + 1])


class Mask(FramePanel):
    kind = "mask"

    def describe(self, recording: rr.RecordingStream) -> None:
        if labels := self.field.labels:
            classes = list(enumerate(map(printable, labels[: 1 << 16])))
            recording.log(self.path, rr.AnnotationContext(classes), static=True)

    def archetype(self, value: Array) -> rr.AsComponents:
        return rr.SegmentationImage(self._thin(_plane(value), _CELLS).astype(np.uint16), opacity=1.0)


class Grid(FramePanel):
    """A heat map of two axes, with a slider for each other one."""

    kind = "heat map"
    view_class = rrb.TensorView

    def __init__(self, key: str, path: str, field: Field, example: Any) -> None:
        super().__init__(key, path, field, example)
        self._flat_axes = tuple(axis for axis, size in enumerate(field.shape) if size == 1)

    def view(self, **options: Any) -> rrb.View:
        shape = np.squeeze(self.example, self._flat_axes).shape
        long_axes = [axis for axis, size in enumerate(shape) if size >= _LEAST_SIDE]
        height, width = (long_axes if len(long_axes) > 1 else range(len(shape)))[-2:]
        others = [axis for axis in range(len(shape)) if axis not in (height, width)]
        selection = rrb.TensorSliceSelection(width=width, height=height, slider=others)
        return super().view(slice_selection=selection, scalar_mapping=rrb.TensorScalarMapping(colormap="viridis"))

    def archetype(self, value: Array) -> rr.AsComponents:
        return rr.Tensor(_real(self._thin(value.squeeze(self._flat_axes), _CELLS)))


class Bars(FramePanel):
    kind = "bars"
    view_class = rrb.BarChartView

    def archetype(self, value: Array) -> rr.AsComponents:
        heights = np.nan_to_num(_real(self._thin(value.ravel(), _BARS)), posinf=0, neginf=0)
        places = self._thin(np.arange(value.size, dtype=np.int32), _BARS) if self.thinned else None
        return rr.BarChart(heights, color=_COLOURS[0], abscissa=places)


class Points(FramePanel):
    """Rows of x and y, of x, y and z, or of those and a colour."""

    kind = "points"

    def view(self, **options: Any) -> rrb.View:
        view_class = rrb.Spatial2DView if self.field.shape[-1] == 2 else rrb.Spatial3DView
        return view_class(origin=self.path, contents="$origin", name=printable(self.key))

    def archetype(self, value: Array) -> rr.AsComponents:
        rows = _real(self._thin(value.reshape(-1, value.shape[-1]), _POINTS, 1)).astype(np.float32)
        rows = rows[np.isfinite(rows).all(axis=1)]
        radius = rr.Radius.ui_points(1.5)
        if rows.shape[1] == 2:
            return rr.Points2D(rows, radii=radius, colors=_COLOURS[0])
        colours: Any = _COLOURS[0]
        if rows.shape[1] == 6 and len(rows) and rows[:, 3:].min() >= 0:  # otherwise they are normals or speeds
            colours = (rows[:, 3:] * (255 if rows[:, 3:].max() <= 1 else 1)).clip(0, 255).astype(np.uint8)
        return rr.Points3D(rows[:, :3], radii=radius, colors=colours)


def panel_class(key: str, field: Field, example: Any) -> type[Panel] | None:
    """None for a field that holds no values."""
    shape = [size for size in field.shape if size != 1]
    kind = field.dtype.kind
    name = key.lower()
    if 0 in shape:
        return None
    if kind == "S" and not field.shape and (field.encoding in IMAGES or _media_type(example)):
        return ImageFile
    if kind in "SUmM":
        return Text
    if not shape and (field.labels or kind == "b"):
        return States
    if field.labels and len(shape) == 1:
        return Text
    is_image = field.encoding in (*IMAGES, "h264")
    is_plane = len(shape) == 2 and all(size is None or size >= _LEAST_SIDE for size in shape)
    if is_plane and kind in "iu" and (field.labels or re.search(r"seg|mask", name)):
        return Mask
    if is_plane and ("depth" in name or (is_image and field.dtype == np.uint16)):
        return Depth
    if None not in shape and np.size(example) <= _CURVES and not (is_image or is_plane):
        return Curves
    if len(shape) <= 1:
        return Bars
    if is_image or field.dtype == np.uint8 or re.search(r"image|img|rgb|pixel|cam(era)?(\b|_|\d)", name):
        stand_in = example if np.size(example) else np.zeros([size or _LEAST_SIDE for size in field.shape])
        if _frames(stand_in, field) is not None:
            return Camera
    if len(shape) == 2 and field.shape[-1] in (2, 3, 6) and kind in "fV" and (shape[0] or _CURVES) >= _CURVES // 3:
        return Points
    return Grid


def _frames(value: Array, field: Field) -> Array | None:
    """`value` with the axes frame, height, width and channel. None if it is no picture, or too many."""
    if field.encoding in (*IMAGES, "h264"):
        pixels = np.atleast_3d(value)
        return pixels[None, ..., :1] if pixels.shape[2] == 2 else pixels[None]
    value = value.squeeze()
    if value.ndim < 2:
        return None
    if value.ndim == 2:
        value = value[..., None]
    elif value.shape[-1] >= _LEAST_SIDE:
        value = np.moveaxis(value, -3, -1) if value.shape[-3] == 3 else value[..., None]
    elif value.shape[-1] != 3 and not (value.shape[-1] == 4 and value[..., 3].min() == value[..., 3].max() > 0):
        value = np.moveaxis(value, -1, -3)[..., None]  # grey frames, since the last channel is no opacity
    frames = value.reshape(-1, *value.shape[-3:])
    return frames if len(frames) <= _MOST_TILES and min(frames.shape[1:3]) >= _LEAST_SIDE else None


def _plane(value: Array) -> Array:
    return np.atleast_2d(value.squeeze())


def _real(values: Array) -> Array:
    """In a dtype that Rerun has. Of complex numbers, the magnitudes."""
    kind = values.dtype.kind
    if kind == "c":
        return np.abs(values)
    return values.astype(np.uint8 if kind == "b" else np.float32) if kind in "bV" else values


def _media_type(data: bytes) -> str | None:
    return next((name for signature, name in _SIGNATURES.items() if data.startswith(signature)), None)
