"""`Reader`: each sample once, in batches, from a position that can be saved. Start at `reader`.

A batch is made in stages:

1. Choose offsets. `range_plan` turns `start` and `stop` into offsets at each source.
   `source_range` is one source's part, and refuses a position that does not hold there.
2. Order and split them. `schedule` picks the source that gives the next batch, and tracks the position.
   `permutation` is the order of a shuffle. `position.ReaderShare` says which batches belong to this rank and worker.
3. Fetch and decode. `batching` fetches the offsets of this reader's batches, in order or shuffled.
   `sequential` serves a single reader in order, which prefetches whole runs of records instead.

`position` is the JSON value that a batch carries, and `commits` stores one at the sources under a reader's name.

All of this runs on the caller's thread, with no lock. Only `Reader.commit` may be called from a second thread:
commits have connections of their own.
"""
