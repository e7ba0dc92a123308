"""A radio dataset in HDF5 to TFDS: python examples/radio_to_tfds.py radio.h5 DATA_DIR

The file holds X (signals, float32 [n, 1024, 2]), Y (one-hot classes) and Z (signal-to-noise ratios, [n, 1]).
Afterwards: tfds.load("radio", data_dir=DATA_DIR, split="train", as_supervised=True)
"""

import sys

import h5py
import numpy as np

from tfstream import Field, datasets

CLASSES = ["BPSK", "QPSK", "8PSK", "16QAM"]

with h5py.File(sys.argv[1]) as file:
    signals, classes, ratios = file["X"], file["Y"], file["Z"]
    in_test = np.random.default_rng(0).random(len(signals)) < 0.2  # no row changes its split when the file grows
    written = datasets.write(
        f"{sys.argv[2]}/radio/1.0.0",
        {"train": np.flatnonzero(~in_test), "test": np.flatnonzero(in_test)},  # read in order, and shuffled later
        transform=lambda n: {"rf_signal": signals[n], "label": classes[n].argmax(), "snr": ratios[n, 0]},
        schema={"label": Field("int64", labels=CLASSES), "snr": Field("float32", doc="Signal to noise, in dB")},
        shuffle=0,
        info={"description": "Modulated radio signals", "supervised_keys": ("rf_signal", "label")},
    )
print(written.folder, written.splits)
