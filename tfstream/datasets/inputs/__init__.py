"""What `tfstream convert` reads. The kind of an input is detected from its content.

    base             `Input`, which every kind implements, and `InputRequest`, which it is opened from. Start here
    image_folder     a folder of images; `image_headers` reads what decides how each is stored
    episodes         `EpisodeInput`, which gives the steps of any kind their ids, numbers and metadata
    marks            cuts the rows of any other input into episodes
    arrays           .npy, .npz and HDF5 files, which `array_io` reads
    lerobot          a LeRobot dataset, with its videos
    tables           Parquet and CSV files, which `table_files` finds
    rlds             an RLDS dataset, whose records are episodes
    tfrecord_files   TFRecord files, and the folder of a dataset or of a stream

To add a kind, write its `Input` in a file of its own, and list it in `_KINDS` with a test that recognises a
request. Whatever an input skips or changes goes into its `notes`, so that no data is lost in silence.
"""

from __future__ import annotations

from collections.abc import Callable

from tfstream.datasets.inputs import image_folder, lerobot, marks, rlds, tfrecord_files
from tfstream.datasets.inputs.array_io import array_formats
from tfstream.datasets.inputs.arrays import opening
from tfstream.datasets.inputs.base import Input, InputRequest
from tfstream.errors import BadArgument


def _has_array_episodes(request: InputRequest) -> bool:
    """Such a folder may also hold plots and logs, which do not make it one of images or tables."""
    return any(request.episodes) and any(map(request.array_files_in, request.paths))


def _open_tables(request: InputRequest) -> Input:
    from tfstream.datasets.inputs.tables.table_input import TableInput  # it needs pyarrow

    return TableInput(request)


# The first kind that recognises a request opens it.
_KINDS: list[tuple[Callable[[InputRequest], bool], Callable[[InputRequest], Input]]] = [
    (lerobot.recognises, lerobot.open_dataset),
    (rlds.recognises, rlds.RldsDataset),
    (lambda request: request.dataset is not None, tfrecord_files.open_dataset),
    (_has_array_episodes, opening.open_arrays),
    (lambda request: any(map(image_folder.holds_images, request.paths)), image_folder.ImageFolder),
    (lambda request: bool(request.tables), _open_tables),
    (lambda request: array_formats.format_of(request.files[0]) is not None, opening.open_arrays),
    (lambda _: True, tfrecord_files.open_files),
]


def open_input(request: InputRequest) -> Input:
    """Reads as much as it takes to know the schema and the counts."""
    opener = next(opener for recognises, opener in _KINDS if recognises(request))
    if request.images.encoding == "h264" and opener is not lerobot.open_dataset:
        raise BadArgument("--encoding h264 is for the videos of a LeRobot dataset")
    if request.header is not None and opener is not _open_tables:
        raise BadArgument(f"--header and --no-header are for CSV files, and {request.paths[0]} is not one")
    for name, value in request.images._asdict().items():
        is_for_video = name == "encoding" and opener in (tfrecord_files.open_files, lerobot.open_dataset)
        if value and opener is not image_folder.ImageFolder and not is_for_video:
            raise BadArgument(
                f"--{name.replace('_', '-')} is for a folder of images, and {request.paths[0]} is not one"
            )
    if not any(request.episodes):
        return marks.hint_at_episodes(opener(request))
    if opener is opening.open_arrays:
        return opener(request)
    if request.episodes.sample_per_file:
        raise BadArgument(f"--sample-per-file is for .npy, .npz and HDF5 files, and {request.paths[0]} has none")
    return marks.open_marked(request, opener)
