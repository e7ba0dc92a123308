"""Reads and writes anyone's TFRecord files, with no TensorFlow. It knows nothing of daemons.

From the bottom up:

    codec/        record framing and CRCs; Examples to and from numpy columns
    io/           local files and object stores, compression, sequential scans, salvage of damaged files
    tfds/         the folder layout and feature descriptions of TensorFlow Datasets
    discovery/    from a path, a glob or a folder to its files, and to the index and the schema beside each
    video         the frames in a stream's shards, which depend on earlier records
    reading       `read`, `load` and `records`: whole files in order (`untyped` decodes those with no schema)
    file, index   `File`: random access through an index
    writer        `write` and `Writer`, whose input `writer_input` cuts into blocks
    described     the forms in which loaders return records
    shares        the division of records among ranks and workers
    loaders/      shuffled, mixed and resumable epochs, for PyTorch and `tfstream.compat`

`guess_schema` and `tf_snippet` serve `tfstream inspect`. Only decoding and reads from an object store use threads.
Start with `reading.py` and `writer.py`.
"""

from typing import TYPE_CHECKING

from tfstream import lazy

if TYPE_CHECKING:
    from tfstream.tfrecord.file import File
    from tfstream.tfrecord.reading import load, read, read_sequences, records
    from tfstream.tfrecord.writer import Writer, write

__all__ = ["File", "Writer", "load", "read", "read_sequences", "records", "write"]

lazy.export(__name__, {**dict.fromkeys(__all__, "reading"), "File": "file", "Writer": "writer", "write": "writer"})
