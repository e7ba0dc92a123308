"""Reads the folders of TensorFlow Datasets (TFDS), without TFDS or TensorFlow. It starts no threads.

- `tfds_folder`: finds a dataset, and reads its splits and shard names from dataset_info.json. Start here.
- `tfds_features`: turns features.json into a schema, and decodes sequences that no plain `Field` describes.

`tfstream.datasets` writes such folders.
"""
