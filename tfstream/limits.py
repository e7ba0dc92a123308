"""The sizes beyond which input is refused. docs/limits.md lists them for users."""

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

SAMPLE_BYTES = GIB + MIB  # one sample of a stream, as sent: 1 GiB of values, with their lengths and shapes
RECORD_BYTES = 2 * GIB - 1  # one payload of any file: protobuf's own limit
INFLATED_BYTES = GIB  # one compressed value, once inflated
DEFAULT_BYTES = 64 * MIB  # of the fields added to a stream: the ingest loop fills them in for older producers
SCHEMA_BYTES = 4 * MIB  # a schema as JSON
MESSAGE_BYTES = 65 * MIB
MESSAGE_SAMPLES = 1 << 16
SAMPLE_STRINGS = 1 << 24  # in one sample of a stream: the ingest loop checks them one by one

FIELDS = 4096
NESTING = 32
AXES = 16
KEY_BYTES = 1024

STREAMS = 1024  # of one daemon
PRODUCERS = 10_000  # connected to one daemon
REMEMBERED_PRODUCERS = 16_384  # of one stream, and as many forwarders
REMEMBERED_TERMS = 16_384  # of one stream: the times that a writer has opened it
NAMED_READERS = 1024  # of one stream
RANK_ENTRIES = 16_384  # of one stream: the ranks and workers of its named readers
POSITION_BYTES = 64 * KIB

CONDITION_CHARACTERS = 1 << 20  # a `where`, which may list the ids of many episodes
CONDITION_DEPTH = 64
ANNOTATION_NAMES = 256  # in one call of `annotate`
ANNOTATION_BYTES = 1024  # one name, or one string value
WINDOW_STEPS = 1 << 20  # from a window's first step to its last
