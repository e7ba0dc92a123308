"""Opens sources, and reads one stream name at one or many of them.

    opening            turns an address, a folder or a URL into a `Source` (the interface is in `store.source`)
    daemon_source      the `Source` behind a daemon's reader socket; `pieces` fetches a large record for it
    read_ahead         chooses the ranges that it asks for early
    source_set         `SourceSet`: all sources of one reader. Start here
    feed               `Feed`: one source of that set, whose records it fetches and decodes
    next_block         reads a root's next block for it, on another core
    chosen_fields      `ChosenFields`: the schema that a set's feeds share, and how many samples to fetch at once
    chains             `ChainFinder`: fetches the earlier packets that a feed's video frames depend on
    step_pages         its cache of the journal's steps
    annotation_source  counts and decodes the annotations of a stream
    probe              `Probe`: calls a source that is down until it answers
    spans              merges ranges of offsets, such as a source's gaps

Everything else runs on the caller's thread, except that each source that is down has a probe thread.
"""
