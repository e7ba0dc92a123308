"""What `tfstream convert` reads. The kind of an input is detected from its content.

    base, request    `Input`, which every kind implements, and `InputRequest`, which it is opened from. Start here
    tfds_dataset     the folder of a dataset
    image_folder     a folder of images; `image_headers` reads what decides how each is stored
    array_files      arrays on disk (`disk_array`), in one of the `array_formats`: `npy` and `hdf5`
    tfrecord_files   TFRecord files, and the folder of a stream

To add a kind, write a file with a function that recognises a request and an `Input` that opens it, and list the pair in
`_KINDS`. Whatever an input skips or changes goes into its `notes`, so that no data is lost in silence.
"""

from __future__ import annotations

from collections.abc import Callable

from tfstream.datasets.inputs import array_files, image_folder, tfds_dataset, tfrecord_files
from tfstream.datasets.inputs.base import Input
from tfstream.datasets.inputs.request import InputRequest
from tfstream.errors import BadArgument

# The first kind that recognises a request opens it.
_KINDS: list[tuple[Callable[[InputRequest], bool], Callable[[InputRequest], Input]]] = [
    (tfds_dataset.recognises, tfds_dataset.open_dataset),
    (image_folder.recognises, image_folder.ImageFolder),
    (array_files.recognises, array_files.ArrayFiles),
    (lambda _: True, tfrecord_files.open_files),
]


def open_input(request: InputRequest) -> Input:
    """Reads as much as it takes to know the schema and the counts."""
    opener = next(opener for recognises, opener in _KINDS if recognises(request))
    for name, value in request.images._asdict().items():
        if value and opener is not image_folder.ImageFolder:
            raise BadArgument(
                f"--{name.replace('_', '-')} is for a folder of images, and {request.paths[0]} is not one"
            )
    return opener(request)
