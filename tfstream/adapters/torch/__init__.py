"""PyTorch datasets over streams (`streams`) and over TFRecord files (`files`). Start at `epoch_dataset`.

Most of the package answers one question: which batches has the training step been given? That decides when an
epoch ends and where a checkpoint resumes, and PyTorch does not tell an iterable dataset. A *pass* is the data of
one epoch, and a *loop* is one `for batch in loader`, which may read only part of a pass. In each loop:

1. `loader_hooks` sees `iter(loader)`, and `frameworks` finds out whether Accelerate or Lightning is the caller.
2. The dataset's `epoch_tracker` chooses the epoch and the start, and a `WorkerChannel` takes them to the workers.
3. Each worker reads its share as `stream_passes` or `file_passes` defines it; `passes` is their interface.
4. Every batch brings its worker's position back, and `loop_tracker` records it in the trainer's process.

Replays and mixes have no epochs: they are built on `draw_dataset`.
`processes` deals with ranks and workers, and has the only threads: a worker's watchdog and a warning timer.
`tensors` and `collate` convert batches. Every use of another library's private names is in `private_apis`.
"""

from tfstream.adapters.torch import loader_hooks
from tfstream.adapters.torch.collate import pad_collate
from tfstream.adapters.torch.files import MultiTFRecordDataset, TFRecordDataset, TFRecordMapDataset
from tfstream.adapters.torch.streams import MixDataset, ReplayDataset, StreamDataset
from tfstream.adapters.torch.tensors import TensorBatch

__all__ = [
    "MixDataset",
    "MultiTFRecordDataset",
    "ReplayDataset",
    "StreamDataset",
    "TFRecordDataset",
    "TFRecordMapDataset",
    "TensorBatch",
    "pad_collate",
]

loader_hooks.install()
