"""The server behind `tfstream serve`. Start with `server`, which wires the parts together, starts and stops them.

    main thread     `ingest_loop` receives and encodes samples; signals, reloads and `systemd` are handled here too
    write workers   commit, seal and delete for all streams; see `tfstream.store.write`
    reader loop     `reader_loop` holds readers' requests until their samples exist, and its workers answer them
                    with `read_requests`; `read_throttle` puts ingest before catch-up reads, and `reply_budget`
                    bounds the memory of large replies
    annotating      `annotator` stores annotations, on workers of the loop whose socket they came by
    archiver        `archiver` runs the `uploads` of sealed shards, on workers of its own; `admission` asks the archive
                    about the name of a new stream
    HTTP            `http` serves `metrics` (with `reader_lag`) and the health checks

Both socket loops sleep in a `poller`, through which other threads send them news. No thread belongs to a stream, and
all workers start on demand. `config`, `auth`, `logging_setup` and `malloc` set the process up.
"""

__all__: list[str] = []
