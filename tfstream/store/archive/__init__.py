"""Streams in an object store. An archive has the layout of a root, but only sealed shards.

    listing         `ArchiveListing`: which shards the archive holds, and the state that follows from them. Start here
    archive_source  `ArchiveSource`: reads them, with prefetching or through the host's cache
    span_downloads  `SpanDownloads`: a rank's own batches of a pass in order, ahead of time
    tiered_source   `TieredSource`: the daemon's choice between its root and its archive, for each request
    upload          `Upload`: copies sealed shards to the archive, and never replaces a shard that is there
    outgoing        measures, checks and reads the local shards that are to go
    claims          which stream has a name, and how what is in its way is moved aside
    positions       the copy of the positions that named readers have committed at the root
    download        brings one shard back, checked and sealed
    restore         `StreamRestore`: rebuilds a stream in a root

Downloads run on the shared threads of `objects.workers`. Uploads are driven by `daemon.archiving`.
"""
