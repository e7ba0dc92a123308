"""Finds and mends damage, for `tfstream verify` and `tfstream repair`.

    verify          checks every checksum, index and journal. Start here
    salvage_plan    works out which records of a damaged shard can keep their offsets
    repair_stream   stages the new files of a shard, and moves them in
    repair_file     rewrites a file that belongs to no stream

Everything runs on the caller's thread. Verifying takes no lock, so it is safe on a live root. Repairing a stream holds
the stream's lock, or has its writer move the new files in. It keeps the damaged originals, and never shifts an offset.
"""
