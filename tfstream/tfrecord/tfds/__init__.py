"""The folders of TensorFlow Datasets."""
