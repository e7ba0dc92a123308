"""The protocol between clients and the daemon, and the one place that opens sockets. See docs/protocol.md.

    messages.proto, messages   the headers, and their conversion to and from bytes, errors and records. Start here
    ingest_client              the producer's side of ingest: a state machine with no I/O
    ingest_server              the daemon's side of ingest, also with no I/O
    peers                      its state for each connection
    flow_control               its windows and its buffer, which bound the daemon's memory
    roster                     its list of producers, for operators
    manager, effects           answer Manage (seal, trim, remove, repair), and say what a deletion would take
    turns                      permits for messages that are larger than a window; joins their pieces
    sockets                    ZeroMQ: a client's `Connection` and the daemon's `Listener`
    keys, curve                key files, and the CurveZMQ handshake
    hosts                      host names in IPv4 and IPv6, and a probe for whether anything listens

Nothing here has a lock: each object is used by one thread at a time. This package starts `tfstream-gate`, in a daemon
with keys, which decides whether to admit each new peer, and a `tfstream-manage` thread for each Manage.
"""

__all__: list[str] = []
