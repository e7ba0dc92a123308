"""Sends a model's weights from a learner to its actors, on an ordinary stream. A version is one sample.

    publisher    `Publisher` sends one version at a time, on the caller's thread, and learns its offset
    subscriber   `Subscriber` hands over what its `fetcher` has made ready
    fetcher      one thread for each subscriber. It does all the I/O, the checking and the copying
    layout       a tree's structure, and how it maps to a schema, a row and a record
    leaves       arrays, tensors and scalars to numpy and back

The writer's part is in `store`: `policy` says what marks such a stream, and `write/housekeeping` trims it.
"""
