"""The server behind `tfstream serve`. Start with `server`, which wires the parts together, starts and stops them.

    main thread     `ingest_loop` receives and encodes samples; signals, reloads and `systemd` are handled here too
    write workers   commit, seal and delete for all streams; see `tfstream.store.write`
    reader loop     `readers` holds readers' requests until their samples exist, and its workers answer them
    annotating      `annotator` stores annotations, on workers of the loop whose socket they came by
    archiver        `archiving` uploads sealed shards, on workers of its own
    HTTP            `http` serves `metrics` and the health checks

Both socket loops sleep in a `poller`, through which other threads send them news. No thread belongs to a stream, and
all workers start on demand; streams take turns on `fair_workers`. `config`, `auth`, `logging_setup` and `malloc` set
the process up.
"""

__all__: list[str] = []
