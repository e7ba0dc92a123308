"""tf.data datasets over streams and over TFRecord files.

`streams` wraps a Reader in `Dataset.from_generator`, so Python checks and decodes the records. Each iterator has a
thread that waits for batches (`polling`), so that TensorFlow's own threads never block for long in Python.

`files` builds a pipeline of TensorFlow's ops alone. `parsing` turns serialized Examples into tensors for it.
`tensors` has the dtypes and ragged tensors that both kinds of dataset use.
"""

from tfstream.adapters.tensorflow.files import file_dataset
from tfstream.adapters.tensorflow.parsing import parser
from tfstream.adapters.tensorflow.streams import dataset

__all__ = ["dataset", "file_dataset", "parser"]
