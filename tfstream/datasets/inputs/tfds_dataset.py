"""The folder of a dataset as an input. Its splits and its `info` are kept."""

from __future__ import annotations

from tfstream.datasets import metadata
from tfstream.datasets.inputs.base import Input
from tfstream.datasets.inputs.request import InputRequest
from tfstream.datasets.inputs.tfrecord_files import TfrecordFiles
from tfstream.errors import CorruptionError
from tfstream.tfrecord.tfds import tfds_folder


def recognises(request: InputRequest) -> bool:
    return request.dataset is not None


def open_dataset(request: InputRequest) -> Input:
    dataset = request.dataset
    assert dataset is not None
    source = TfrecordFiles({split: dataset.files(split) for split in dataset.splits}, dataset.schema)
    for split, shards in dataset.splits.items():
        if source.counts[split] != sum(shards.values()):
            raise CorruptionError(
                f"{dataset.folder}: split {split} has {source.counts[split]} records, and {tfds_folder.INFO} lists "
                f"{sum(shards.values())}. Copy the dataset again, or name its shards to convert them as they are"
            )
    info = metadata.info(dataset.folder)
    source.info = {**info.extended, **{key: getattr(info, key) for key in (*metadata.TEXTS, "supervised_keys")}}
    return source
