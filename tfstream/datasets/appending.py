"""`tfstream convert` into a stream."""

from __future__ import annotations

import tempfile

from tfstream.client.producer import Producer
from tfstream.client.transport.ingest_channel import check_target
from tfstream.datasets.converting import Load, Written
from tfstream.errors import Error
from tfstream.tfrecord.codec.decoder import Decoder
from tfstream.tfrecord.tfds import tfds_features


def to_stream(target: str, load: Load, stream: str, keys: str | None) -> Written:
    """The end of a stream. An append cannot be undone, so all of the input is checked before any is sent."""
    check_target(target, stream)
    conversion = load()
    split = conversion.only_split("a stream")
    schema = conversion.schema
    conversion.require_fields("a stream")
    for _ in conversion.records(split, None, "checking"):
        pass
    decoder = Decoder(tfds_features.with_image_files(schema))
    producer = Producer(target, stream, schema=schema.nested(), keys=keys)
    try:
        with producer:
            for records in conversion.records(split, tempfile.gettempdir()):
                producer.send_batch(schema.nest(decoder.decode(records)))
    except Error as error:
        if stored := producer.stats.confirmed:
            error.args = (f"{error}. The first {stored} samples are in the stream",)
        raise
    return f"stream {stream} at {target}", {split: producer.stats.confirmed}
