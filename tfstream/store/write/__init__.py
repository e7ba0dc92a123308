"""Writes the streams of a root. The daemon, a Producer on a root and a spool all use this one path.

Start with `commit_log`, then `shard_writer`.

    registry      the open streams of one root, and `context`, what they share
    commit_log    one open stream: its `log_phases`, its queue of jobs, and who may touch what
    committer     the commit task's own side: the lock, group commit, rotation by age, and closing idle files
    sequencer     drops resent samples, and encodes the rest; no I/O
    shard_writer  the order of writes and syncs; `recovery` restores it after a crash
    large_record  a record that is written straight from its row
    housekeeping  seals complete shards and applies retention, so that no commit waits for them
    removal       takes a whole stream out of its root, and deletes its files
    replacement   puts the files of a repaired shard in place
    scheduler     the worker threads and timers that all streams share

`annotation_log` holds a stream's annotations, which processes write in turns with a `shard_writer` of their own.

The *ingest thread* is the caller's: it greets producers and encodes their rows, and never waits for a sync. Each stream
has a *commit task* and a *housekeeping task*. A task runs on any worker, but never on two at once, so it owns its
fields as a thread would. An idle stream has no thread and no open shard, and runs only when one of its timers is due.
"""
