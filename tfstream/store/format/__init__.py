"""The files of a stream, as bytes. docs/format.md is the specification.

    layout          the names of all files under a root
    journal         opens and parses a journal, wherever its bytes lie. Start here
    record_map      where each record of a shard lies
    producer_table  the number of each producer's next sample, by which resends are trimmed
    trailer         the spare copy of the last journal entry, which follows the records of the open shard
    column_file     the scalar fields of a sealed shard, by column; made from a `scalar_copy` in memory
    annotation      an annotation's record, and what its values may be
    shard_files     opens the shards and journals of a folder for reading

Nothing here writes a file, locks one, or starts a thread.
"""
