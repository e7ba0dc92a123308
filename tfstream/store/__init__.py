"""Streams on disk: shards, journals, group commit, recovery and retention.

A stream is a folder of shards. Each shard has a journal, and a sample exists once a durable journal entry names it.

    source, state, terms  what a reader sees: the `Source` interface, a stream's state, and who wrote each offset
    scalars               decodes scalar fields from records, for `Source.columns`
    policy                the sizes and ages at which shards are sealed and deleted
    format                the files as bytes. Start here
    fs                    the system calls that change a root, locks, and the positions of named readers
    write                 group commit, recovery, sealing and retention
    read                  the `Source` of a root, and the parts that it shares with that of an archive
    archive               uploads to an object store, and the `Source` that reads them
    repair                `tfstream verify` and `tfstream repair`

Readers share no memory and no lock with the writer: they learn everything from the files.
"""

__all__: list[str] = []
