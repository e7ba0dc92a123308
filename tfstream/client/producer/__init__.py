"""The writing client. A `Producer` sends samples, and keeps each one until it is on disk.

A sample passes through these parts. Start with `sender`, which says which thread touches what:

    Producer.send -> row -> RowBuffer -> Outbox -> IngestChannel -> a daemon, a root or a Spool

    producer                the public class: checks arguments and samples
    sender                  the state behind a producer, and its life cycle
    schema_handshake        the first contact
    video                   encodes frames, with one chain for each episode and camera
    size_check              refuses a sample that the target would refuse for its size
    row_buffer, timer       gather rows into messages
    backpressure, flushing  wait for room, and for confirmation
    exit_hooks, signals     flush when the process ends
    spool, forwarder        a local root that takes samples first, and the copying of one stream into another
    annotation_forwarder    copies annotations after their samples
    finish                  ends a stream

The caller's own thread does the sending. There is also a `tfstream-producer` thread for each producer (`timer`), a
`tfstream-spool` thread for each spool, and one `tfstream-signals` thread while any producer is open.
"""

from typing import TYPE_CHECKING

from tfstream import lazy

if TYPE_CHECKING:
    from tfstream.client.producer.producer import Producer, Stats

__all__ = ["Producer", "Stats"]

lazy.export(__name__, dict.fromkeys(__all__, "producer"))
