"""`Reader`: each selected sample or window once, in batches, from a position that can be saved. Start at `reader`.

A *draw* is one item of a batch: a sample, a window or an episode. A batch is made in stages:

1. Bound the range. `range_plan` turns `start` and `stop` into offsets at each source.
   `source_range` is one source's part, and refuses a position that does not hold there.
   `worker_plan` adds what the adapters ask about the range before they read it.
2. Select. `query` is the condition and the window. `walks` finds and judges a source's draws, around its `gaps`.
3. Order and split. `orders` numbers the draws in order, and `shuffling` in that of a `permutation`.
   `position.ReaderShare` says which batches belong to this rank and worker.
   `schedule` picks the source that gives the next batch, and tracks the position.
4. Fetch and decode. `batching` fetches the draws of this reader's batches.
   `sequential` serves a single reader of all samples in order, which prefetches whole runs of records instead.
5. Deliver. `delivery` cuts what was decoded into batches, and keeps some ready.

`position` is the JSON value that a batch carries, and `commits` stores one at the sources under a reader's name.

One thread at a time runs all of this: the caller's, or while that is away, the prefetcher's. Only `Reader.commit` may
be called from a second thread: commits have connections of their own.
"""
