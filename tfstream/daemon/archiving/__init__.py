"""The daemon's side of the archive. Start with `archiver`, which owns the workers that all of this runs on.

`uploads` has the tasks that upload one stream's sealed shards, and its annotations. `admission` asks the archive about
the name of a new stream. What an upload writes, and in what order, is in `tfstream.store.archive`.
"""
