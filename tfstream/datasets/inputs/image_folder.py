"""A folder of images as an input. A file that needs no change is stored as it is, once it is known to decode."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from tqdm import tqdm

from tfstream import limits
from tfstream.datasets.inputs.base import SPLIT_NAMES, TRAIN, Input, InputRequest
from tfstream.datasets.inputs.image_headers import ImageHeader, header_of, is_image, orientation
from tfstream.errors import BadArgument, CorruptionError, RefusedError, SchemaError
from tfstream.schema.arrays import objects
from tfstream.schema.batch import Array, Columns
from tfstream.schema.encoding_table import encoding_of
from tfstream.schema.encodings import images
from tfstream.schema.field import Field
from tfstream.schema.schema import Schema
from tfstream.text import first_few
from tfstream.tfrecord.discovery.natural_order import in_natural_order

_SPLIT_FOLDERS = {*SPLIT_NAMES, "training", "testing", "eval"}
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "WEBP", "TIFF", "PPM")  # some of Pillow's others run outside programs
_MODES = ("L", "LA", "RGB", "RGBA")
_BLOCK_BYTES = 16 * limits.MIB  # of pixels
_BLOCK_IMAGES = 256
_THREADS = min(os.cpu_count() or 1, 8)  # Pillow works without the GIL


def holds_images(path: str) -> bool:
    """A plot that lies among TFRecord files does not make them a folder of images."""
    if not os.path.isdir(path) or any(".tfrec" in name for name in os.listdir(path)):
        return False
    return any(map(is_image, _walk(path)))


class ImageFolder(Input):
    """The fields are `image`, `label` if there are classes, and `file`, the path inside the folder."""

    def __init__(self, request: InputRequest) -> None:
        super().__init__()
        if len(request.paths) > 1:
            raise BadArgument("give one folder of images, with a subfolder for each class")
        self._folder = request.paths[0]
        self._options = request.images
        self._pillow = images.pillow("Image")
        self._pillow.init()
        self._formats = [name for name in _FORMATS if name in self._pillow.OPEN]
        files = list(_walk(self._folder))
        self.skip("files that are not images", [name for name in files if not is_image(name)])
        placed = self._splits_and_labels(list(filter(is_image, files)))
        self._headers = self._read_headers(list(placed))
        self._labels = {name: placed[name][1] for name in self._headers}
        self._splits: dict[str, list[str]] = {}
        for name in self._headers:
            self._splits.setdefault(placed[name][0], []).append(name)
        self.counts = {split: len(names) for split, names in self._splits.items()}
        self._field = self._image_field(set(self._headers.values()))
        # A palette image is taken for a mask, and keeps its indexes, unless there are true-colour images beside it.
        self._keeps_indexes = self._field.shape[2] == 1 and not self._images_where(_is_true_colour)
        masks = self._images_where(lambda header: header.indexed and self._keeps_indexes)
        if masks and self._field.encoding == "jpeg":
            raise BadArgument(f"a JPEG would blur the palette's indexes in {first_few(masks)}. Give --encoding png")
        self._note_changes()
        self._note_resizing()
        classes = self._classes(placed)
        if classes:
            self.note(
                "Images in no class, whose label is -1", [name for name, label in self._labels.items() if not label]
            )
        label = {"label": Field("int64", labels=classes)} if classes else {}
        self.schema = Schema.of({"image": self._field, **label, "file": Field("str")})
        if classes:
            self.info = {"supervised_keys": ("image", "label")}

    def blocks(self, split: str) -> Iterator[Columns]:
        names = self._splits[split]
        height, width = self._options.resize or max((h[:2] for h in self._headers.values()), key=np.prod)
        step = max(min(_BLOCK_BYTES // (height * width * 4), _BLOCK_IMAGES), _THREADS)
        label = self.schema.fields.get("label")
        classes = {name: index for index, name in enumerate(label.labels or ())} if label else {}
        with ThreadPoolExecutor(_THREADS) as pool:
            for start in range(0, len(names), step):
                part = names[start : start + step]
                block = {"image": objects(pool.map(self._stored_value, part)), "file": objects(map(_as_text, part))}
                if label:
                    block["label"] = np.array([classes.get(self._labels[name], -1) for name in part])
                yield block

    def _splits_and_labels(self, names: list[str]) -> dict[str, tuple[str, str]]:
        """The split and the label of each image, from its path. An image with no label gets an empty string."""
        pattern = self._options.label_pattern
        tops = {name.split(os.sep)[0] for name in names if os.sep in name}
        like_splits = sorted(top for top in tops if top.lower() in _SPLIT_FOLDERS)
        has_splits = self._has_splits = bool(tops) and len(like_splits) == len(tops)
        if not has_splits and len(like_splits) > 1:
            others = first_few(sorted(tops - set(like_splits)))
            self.notes.append(f"The folders {first_few(like_splits)} are not taken as splits, because of {others}")
        loose = [name for name in names if os.sep not in name] if has_splits or (tops and not pattern) else []
        self.skip("images that are in no subfolder", loose)
        placed = {}
        for name in in_natural_order(set(names) - set(loose)):
            parts = name.split(os.sep)
            split = parts.pop(0).lower() if has_splits else TRAIN
            label = parts[0] if len(parts) > 1 else ""
            if pattern is not None:
                match = pattern.search(parts[-1])
                label = match[min(pattern.groups, 1)] if match else ""
                if not label:
                    raise RefusedError(f"the pattern {pattern.pattern!r} finds no label in the name of {name}")
            placed[name] = split, _as_text(label)
        return placed

    def _classes(self, placed: dict[str, tuple[str, str]]) -> list[str]:
        """The class names, in order. A class with no image is kept, so that the labels of the others do not shift."""
        classes = {label for _, label in placed.values()} - {""}
        if classes and self._options.label_pattern is None:
            filled = {os.sep.join(name.split(os.sep)[:depth]) for name in placed for depth in (1, 2)}
            tops = _subfolders(self._folder, "")
            candidates = tops
            if self._has_splits:
                candidates = [inner for top in tops if top in filled for inner in _subfolders(self._folder, top)]
            empty = {name for name in candidates if not _visible(os.path.join(self._folder, name))}
            classes |= {_as_text(os.path.basename(name)) for name in empty}
            others = in_natural_order({*tops, *candidates} - filled - empty)
            self.note("Folders with no images, which are neither classes nor splits", others)
        unused = in_natural_order(classes - set(self._labels.values()))
        self.note("Classes with no images, which keep their labels", unused)
        return in_natural_order(classes)

    def _read_headers(self, names: list[str]) -> dict[str, ImageHeader]:
        headers = {}
        failures = []
        distinct: dict[ImageHeader, ImageHeader] = {}  # equal headers share one object, to save memory
        for name in tqdm(names, "looking at the images", unit=" files", leave=False, delay=1, disable=None):
            try:
                with self._opened(name, None) as image:
                    header = header_of(image)
                    if self._options.skip_unreadable:
                        image.load()
                headers[name] = distinct.setdefault(header, header)
            except CorruptionError as error:
                failures.append(str(error))
        if failures and not (self._options.skip_unreadable and headers):
            raise _unreadable(first_few(failures))
        self.skip("unreadable images", failures)
        return headers

    def _image_field(self, headers: set[ImageHeader]) -> Field:
        """The one field that holds all of the images, under the user's options."""
        heights, widths, counts, dtypes, formats, *_ = (set(values) for values in zip(*headers, strict=True))
        channels = self._options.channels
        encoding = self._options.encoding
        size = self._options.resize or [next(iter(sizes)) if len(sizes) == 1 else None for sizes in (heights, widths)]
        if channels is None:
            channels = next(iter(counts)) if len(counts) == 1 else 3
            if len(counts) > 1:
                self.notes.append("The images differ in their channels, so all became RGB. --channels chooses")
        dtype = next(iter(dtypes)) if len(dtypes) == 1 and channels == 1 and encoding != "jpeg" else "uint8"
        if "float32" in dtypes and dtype != "float32":
            name = next(name for name, header in self._headers.items() if header.dtype == "float32")
            raise RefusedError(f"{name} holds floats, which go only with other such images, in one channel of png")
        asks_for_8_bits = encoding == "jpeg" or self._options.channels not in (None, 1)
        if dtype == "uint8" and not asks_for_8_bits:
            self._refuse_to_lose_bits()
        encoding = encoding or ("jpeg" if formats == {"jpeg"} and channels in (1, 3) else "png")
        try:
            return Field(dtype, (*size, channels), encoding=encoding)
        except SchemaError:
            raise BadArgument(f"a JPEG has 1 or 3 channels, not {channels}. Give --channels 3") from None

    def _images_where(self, condition: Callable[[ImageHeader], bool]) -> list[str]:
        return [name for name, header in self._headers.items() if condition(header)]

    def _refuse_to_lose_bits(self) -> None:
        advice = "To scale all to 8 bits, give --channels 3"
        if colour := self._images_where(lambda header: header.has_16_bits and header.dtype == "uint8"):
            raise RefusedError(f"{first_few(colour)}: 16 bits can be kept only for images of one channel. {advice}")
        if deep := self._images_where(lambda header: header.has_16_bits):
            plain = self._images_where(lambda header: not header.has_16_bits)
            odd, bits, usual = (plain, 8, 16) if len(plain) <= len(deep) else (deep, 16, 8)
            raise RefusedError(
                f"{first_few(odd)}: {bits} bits, among images of {usual} bits. "
                f"Convert or move what does not belong. {advice}"
            )

    def _note_changes(self) -> None:
        """Names the images that are stored with other values, or fewer, than their files hold."""
        field = self._field
        channels = field.shape[2]
        changes: dict[str, Callable[[ImageHeader], bool]] = {
            "Images of 16 bits that were scaled to 8": lambda h: h.has_16_bits and field.dtype == np.uint8,
            "Images of float64 that were rounded to float32": lambda h: h.narrowed,
            "Images whose values were scaled up to 8 bits": lambda h: h.maximum is not None and not h.has_16_bits,
            "Files with several frames, of which only the first was kept": lambda h: h.animated,
            "Images that lost their transparency": lambda h: h.transparent and channels in (1, 3),
            "Images that were converted from CMYK or another colour space": (
                lambda h: h.mode in ("CMYK", "LAB", "YCbCr", "HSV")
            ),
            "Images that were turned upright, as their EXIF data asks": lambda h: h.turned,
            "Palette images that were stored as their indexes": lambda h: h.indexed and self._keeps_indexes,
            "Palette images that were stored as colours (--channels 1 keeps a mask's classes)": (
                lambda h: h.indexed and self._options.channels is None
            ),
            "JPEG files that were encoded again, with loss (--encoding png has none)": (
                lambda h: (
                    h.format == field.encoding == "jpeg" and not _needs_no_change(h, channels, self._options.resize)
                )
            ),
        }
        for what, condition in changes.items():
            self.note(what, self._images_where(condition))

    def _resampling(self, header: ImageHeader) -> str:
        """Interpolation would corrupt masks and depth maps, so any image that may be one is resized by nearest."""
        lossless_grey = header.channels <= 2 and header.format != "jpeg"
        exact = lossless_grey or header.mode in ("P", "PA")
        return self._options.resample or ("nearest" if exact else "bilinear")

    def _note_resizing(self) -> None:
        resize = self._options.resize
        resized = {name: self._resampling(h) for name, h in self._headers.items() if resize not in (None, h[:2])}
        effects = {
            "nearest": "which adds no new values (--resample bilinear is smoother, for photos)",
            "bilinear": "which blends neighbours (--resample nearest does not, for masks)",
        }
        for method, effect in effects.items():
            self.note(
                f"Images resized by {method}, {effect}", [name for name, used in resized.items() if used == method]
            )

    def _stored_value(self, name: str) -> bytes | Array:
        """One image as its field stores it: encoded, or as pixels if the encoding is raw."""
        field = self._field
        header = self._headers[name]
        resize = self._options.resize
        channels = field.shape[2] or 1
        with open(os.path.join(self._folder, name), "rb") as file:
            data = file.read()
        with self._opened(name, data) as image:
            image.load()
            kept = (
                header.format == field.encoding
                and _needs_no_change(header, channels, resize)
                and orientation(image) == 1
            )
            if kept and (header.format == "jpeg" or data[24] == 8):  # that byte is a PNG's bit depth
                return data
            if orientation(image) != 1:
                image = images.pillow("ImageOps").exif_transpose(image)
            if header.indexed and self._keeps_indexes:
                image = self._pillow.fromarray(np.asarray(image))
            elif header.dtype != "uint8":
                image = self._pillow.fromarray(_resizable(np.asarray(image), field.dtype.name, header.maximum))
            if field.dtype == np.uint8:
                image = (image.convert("RGBA") if "transparency" in image.info else image).convert(_MODES[channels - 1])
            if resize is not None:
                image = image.resize(resize[::-1], self._pillow.Resampling[self._resampling(header).upper()])
            pixels = np.asarray(image).reshape(image.height, image.width, channels)
        pixels = (pixels.round() if field.dtype == np.uint16 else pixels).astype(field.dtype, copy=False)
        return pixels if field.encoding == "raw" else encoding_of(field).pack(field, pixels)

    @contextlib.contextmanager
    def _opened(self, name: str, data: bytes | None) -> Iterator[Any]:
        """Opens the file, or its bytes `data`, with Pillow. A failure inside the block is a `CorruptionError`."""
        path = os.path.join(self._folder, name)
        try:
            if not os.path.isfile(path):
                raise OSError("not a regular file")
            with self._pillow.open(path if data is None else io.BytesIO(data), formats=self._formats) as image:
                yield image
        except (*images.FAILURES, self._pillow.DecompressionBombError) as error:
            failure = f"{path}: {'not an image' if isinstance(error, self._pillow.UnidentifiedImageError) else error}"
            raise (CorruptionError(failure) if data is None else _unreadable(failure)) from None


def _unreadable(failures: str) -> CorruptionError:
    return CorruptionError(f"cannot read {failures}. Remove what is unreadable, or give --skip-unreadable")


def _is_true_colour(header: ImageHeader) -> bool:
    return header.channels >= 3 and header.mode != "P"


def _needs_no_change(header: ImageHeader, channels: int | None, resize: tuple[int, int] | None) -> bool:
    return header.mode == _MODES[(channels or 1) - 1] and resize in (None, header[:2]) and not header.turned


def _resizable(pixels: Array, dtype: str, maximum: int | None) -> Array:
    """Pixels of more than 8 bits, in a type that Pillow can resize. For a uint8 field, they are scaled down."""
    if pixels.dtype.kind != "f" and not 0 <= pixels.min() <= pixels.max() < 1 << 16:
        raise ValueError("its values take more than 16 bits")
    if maximum is not None and dtype != "uint8":  # undoes Pillow's stretch, as of a 12-bit sensor's values
        pixels = (pixels * (maximum / 65535)).round()
    return (pixels >> 8).astype(np.uint8) if dtype == "uint8" else pixels.astype(np.float32)


def _walk(folder: str, inside: str = "", ancestors: tuple[str, ...] = ()) -> Iterator[str]:
    """The files, relative to `folder`. Links are followed unless they loop, and a hidden folder counts as one file."""
    path = os.path.join(folder, inside)
    if (real := os.path.realpath(path)) in ancestors:
        return
    with os.scandir(path) as entries:
        listed = sorted((entry.name, entry.is_dir()) for entry in entries)
    for name, is_folder in listed:
        if is_folder and not name.startswith("."):
            yield from _walk(folder, os.path.join(inside, name), (*ancestors, real))
        else:
            yield os.path.join(inside, name)


def _visible(folder: str) -> list[str]:
    return [name for name in os.listdir(folder) if not name.startswith(".")]


def _subfolders(folder: str, inside: str) -> list[str]:
    names = [os.path.join(inside, name) for name in _visible(os.path.join(folder, inside))]
    return [name for name in names if os.path.isdir(os.path.join(folder, name))]


def _as_text(name: str) -> str:
    """A file's name as valid text. Bytes that are not UTF-8 are escaped."""
    return os.fsencode(name).decode(errors="backslashreplace")
