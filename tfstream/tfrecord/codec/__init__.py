"""TFRecord framing and `tf.train.Example` payloads, to and from numpy. It does no I/O and starts no threads.

Start at `decoder` and `encoder`. `framing`, `example_bytes` and `varint` hold the wire formats; `projection` drops
features from records; `schemaless_encoder` writes features that have no schema; `scratch` lends buffers.

Each job has one reference, which defines the result and raises every error. A fast path gives the same result or
leaves the records to the reference. tests/tfrecord/codec/test_fast_paths.py compares each with its reference.

    job          reference                        fast path            runs when
    decode       protobuf, in `slot_values`       `fixed_layout`       every field has a fixed size
                                                  `feature_table`      otherwise, for more than 24 records
    check CRCs   the loop in `framing.check`      `framing._intact`    more than 12 records, under 4 KiB on average
    encode       `Encoder._encode_pieces`         `Encoder._encode_fixed`   every field has a fixed size
    project      protobuf                         decode, then encode  fixed sizes, and more than 48 records

Reading with no schema (`tfrecord.untyped`) uses the same two fast paths, on the features of a block's first record.
"""
