"""Turns what a user names (a file, a glob, a folder, a dataset or a stream's folder) into files to read.

    paths           `select` and `files_of`, and the index and the schema beside a file. Start here
    sidecars        which files of a listing hold records, and which only accompany them
    stream_folder   the committed part of a stream's open shard
    natural_order   the order of the files

Nothing here writes a file or starts a thread.
"""
