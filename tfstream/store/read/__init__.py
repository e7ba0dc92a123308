"""Reads a stream from its shards and journals, while a writer appends, rotates and deletes.

    base_source        `BaseSource`: turns offsets into byte ranges, for a root and for an archive. Start here
    root_source        `RootSource`: reads those ranges from a folder
    journal_follower   keeps a root's state up to date from its newest journal
    commit_index       finds the commits of a journal by offset or time, for episode steps and `datetime` starts
    time_search        finds the shard of a time, even if the writer's clock was set back
    keyframes          finds how far back video frames have their keyframes
    shard_cache        keeps record maps and commit indexes in bounded memory
    open_shards        keeps a shard open between a reader's blocks, so that the kernel reads ahead
    mmaps              maps shards into memory for random draws
    cold_reads         tells when those draws miss the page cache, so that their records are fetched together
    committed_extents  tells `tfrecord` how much of an open shard is committed

Nothing here starts a thread. The daemon's workers share one source for each stream, and so keep to two rules:
only catching up with the writer takes the source's lock, and no source has a cursor that one reader could move
under another.
"""
