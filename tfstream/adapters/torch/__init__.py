"""PyTorch datasets over streams and over TFRecord files.

`streams` and `files` have the datasets. `epochs` is their common part: which pass a loop reads, and the
state that resumes it. It learns what the trainer has been given from `loaders`, by way of the records in `loops`,
and what Accelerate or Lightning is doing from `frameworks`. `wrappers` resumes users' datasets that hold ours.
"""

from tfstream.adapters.torch import loaders
from tfstream.adapters.torch.collate import pad_collate
from tfstream.adapters.torch.files import MultiTFRecordDataset, TFRecordDataset, TFRecordMapDataset
from tfstream.adapters.torch.streams import ReplayDataset, StreamDataset
from tfstream.adapters.torch.tensors import TensorBatch

__all__ = [
    "MultiTFRecordDataset",
    "ReplayDataset",
    "StreamDataset",
    "TFRecordDataset",
    "TFRecordMapDataset",
    "TensorBatch",
    "pad_collate",
]

loaders.install()
