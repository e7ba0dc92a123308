"""The order in which a data loader gets the records of files. No framework is imported here.

    file_epoch    one resumable epoch, balanced among ranks, for `adapters.torch`. Start here
    mixing        weighted mixing of splits and the shuffle queue, which `tfstream.compat` uses too

`tfrecord.shares` decides which records go to which rank and worker. Each worker computes its own order from the same
seeds, so workers never communicate, and nothing here starts a thread.
"""
