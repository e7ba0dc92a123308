"""Finished, sharded datasets that TensorFlow Datasets loads. Writing them needs no TensorFlow.

Three entry points produce blocks of records, and all write datasets through `formats`:

    writing      `write`: arrays or samples from Python, which `supply` turns into records. Start here
    exporting    `export`: ranges of streams, which `stream_range` selects from and reads, and `export_job` copies
    converting   `tfstream convert`: files from `inputs`, mapped by `field_choice`, to a file or a dataset,
                 or by `appending` to a stream

They share `shuffle_split` (seeded shuffles and splits), `episode_keys` (the ids that keep an episode in one split),
`metadata` (names, versions and `info`), `origin` (what an export adds to that) and `frames` (video as images).
`inspect` describes data, and writes no dataset.

Samples pass through in blocks, so the data may be larger than memory. Everything runs on the caller's thread, except
that `write` may fork workers, and images are decoded and encoded by a thread pool.
"""

from tfstream.datasets.exporting import Exported, export
from tfstream.datasets.metadata import Info, info
from tfstream.datasets.supply import Shards
from tfstream.datasets.writing import write

__all__ = ["Exported", "Info", "Shards", "export", "info", "write"]
