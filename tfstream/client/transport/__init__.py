"""Carries a client's messages to a daemon or a root, and the replies back.

A *link* sends and receives messages, and may lose them. It is a `wire.sockets.Connection` to a daemon, or a
`LocalLink` to a root.

    ingest_channel   drives a producer's `Outbox` over a link. Start here
    requests         requests and replies over a link, with retries and timeouts: for readers, and for `finish`
    manage           takes `seal`, `trim`, `rm` and a repair to whichever process writes the stream
    local_link       runs the daemon's side of the ingest protocol in this process

Only `local_link` starts threads. The others run on their caller's.
"""
