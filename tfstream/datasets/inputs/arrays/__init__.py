"""Arrays on disk as an input of `tfstream convert`.

array_formats   which files hold arrays; `npy` and `hdf5` describe each array in one as a `disk_array`
array_files     arrays whose rows are samples
"""
