"""The formats that a dataset is written in, and the code that writes its folder.

    shard_output           `DatasetWriter` cuts records into shards, and writes the files that describe them. Start here
    staging                makes the folder appear whole or not at all
    base                   `Format`: what differs between formats
    tfds, rlds, tfrecord   one format each

To add a format, define its `Format` in a file of its own, and list it in `FORMATS`. `write`, `export` and the commands
take their choices from this table.
"""

from tfstream.datasets.formats.rlds import RLDS
from tfstream.datasets.formats.tfds import TFDS
from tfstream.datasets.formats.tfrecord import TFRECORD

FORMATS = {"tfds": TFDS, "rlds": RLDS, "tfrecord": TFRECORD}
SAMPLE_FORMATS = [name for name, format in FORMATS.items() if not format.by_episode]
