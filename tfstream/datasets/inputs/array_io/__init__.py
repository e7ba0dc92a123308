"""Reads the files that hold arrays, and knows nothing of samples or episodes.

`array_formats` recognises them. `npy` and `hdf5` describe each array in one as a `disk_array`. Start there.
"""
