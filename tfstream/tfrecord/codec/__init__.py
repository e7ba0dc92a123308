"""TFRecord framing and `tf.train.Example` payloads, to and from numpy. It does no I/O.

Start at `decoder` and `encoder`. `framing`, `example_bytes` and `varint` hold the wire formats; `padding` chooses
the widths of integers; `packed_values` unpacks encoded values, on several threads; `projection` drops features from
records, and `stored_record` from one that is too large to load; `schemaless_encoder` writes features that have no
schema; `scratch` recycles buffers.

Each job has one reference, which defines the result and raises every error. A fast path gives the same result or
leaves the records to the reference. tests/tfrecord/codec/test_fast_paths.py compares each with its reference.

    job          reference                    fast path                  which runs when
    decode       protobuf, in `slot_values`   `fixed_layout`             every field has a fixed size
                                              `feature_table`            over 24 records or 4 MiB are left to decode
    check CRCs   the loop in `framing.check`  `framing._intact`          there are over 12 records
                                              `framing.intact_copy`      `fixed_layout` gathers small records
                                              `fixed_layout`, in place   records have 4 KiB or more; in a draw, 16
    encode       `Encoder._encode_pieces`     `Encoder._encode_fixed`    every field has a fixed size, and is padded
    project      protobuf                     decode, and then encode    over 48 records, of fields of fixed size

Reading with no schema (`tfrecord.untyped`) uses the same two fast paths, on the features of a block's first record.
"""
