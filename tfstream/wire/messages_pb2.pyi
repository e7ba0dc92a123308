from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Ack(_message.Message):
    __slots__ = ["dropped", "durable", "end", "in_line", "own_end", "pause", "turn", "window"]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    DURABLE_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    IN_LINE_FIELD_NUMBER: _ClassVar[int]
    OWN_END_FIELD_NUMBER: _ClassVar[int]
    PAUSE_FIELD_NUMBER: _ClassVar[int]
    TURN_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    dropped: int
    durable: int
    end: int
    in_line: bool
    own_end: int
    pause: str
    turn: int
    window: int
    def __init__(self, durable: _Optional[int] = ..., end: _Optional[int] = ..., window: _Optional[int] = ..., pause: _Optional[str] = ..., dropped: _Optional[int] = ..., turn: _Optional[int] = ..., in_line: bool = ..., own_end: _Optional[int] = ...) -> None: ...

class Annotate(_message.Message):
    __slots__ = ["episodes", "forwarder", "mark", "number", "seen", "values", "writer"]
    EPISODES_FIELD_NUMBER: _ClassVar[int]
    FORWARDER_FIELD_NUMBER: _ClassVar[int]
    MARK_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    SEEN_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    WRITER_FIELD_NUMBER: _ClassVar[int]
    episodes: _containers.RepeatedScalarFieldContainer[int]
    forwarder: bool
    mark: bytes
    number: int
    seen: int
    values: _containers.RepeatedScalarFieldContainer[str]
    writer: bytes
    def __init__(self, writer: _Optional[bytes] = ..., forwarder: bool = ..., number: _Optional[int] = ..., seen: _Optional[int] = ..., mark: _Optional[bytes] = ..., episodes: _Optional[_Iterable[int]] = ..., values: _Optional[_Iterable[str]] = ...) -> None: ...

class Append(_message.Message):
    __slots__ = ["count", "dropped", "mark", "number", "position", "size", "skipped"]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    MARK_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_FIELD_NUMBER: _ClassVar[int]
    count: int
    dropped: int
    mark: bytes
    number: int
    position: int
    size: int
    skipped: int
    def __init__(self, number: _Optional[int] = ..., count: _Optional[int] = ..., skipped: _Optional[int] = ..., dropped: _Optional[int] = ..., mark: _Optional[bytes] = ..., size: _Optional[int] = ..., position: _Optional[int] = ...) -> None: ...

class Block(_message.Message):
    __slots__ = ["count", "sizes"]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    count: int
    sizes: bytes
    def __init__(self, count: _Optional[int] = ..., sizes: _Optional[bytes] = ...) -> None: ...

class Effect(_message.Message):
    __slots__ = ["annotations", "archived", "before", "damage", "end", "ended", "lacking", "producers", "readers", "size", "start", "started", "stop", "token"]
    ANNOTATIONS_FIELD_NUMBER: _ClassVar[int]
    ARCHIVED_FIELD_NUMBER: _ClassVar[int]
    BEFORE_FIELD_NUMBER: _ClassVar[int]
    DAMAGE_FIELD_NUMBER: _ClassVar[int]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    LACKING_FIELD_NUMBER: _ClassVar[int]
    PRODUCERS_FIELD_NUMBER: _ClassVar[int]
    READERS_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    STARTED_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    annotations: int
    archived: int
    before: int
    damage: str
    end: int
    ended: int
    lacking: str
    producers: _containers.RepeatedScalarFieldContainer[str]
    readers: _containers.RepeatedCompositeFieldContainer[Position]
    size: int
    start: int
    started: int
    stop: int
    token: bytes
    def __init__(self, token: _Optional[bytes] = ..., start: _Optional[int] = ..., stop: _Optional[int] = ..., size: _Optional[int] = ..., started: _Optional[int] = ..., ended: _Optional[int] = ..., before: _Optional[int] = ..., end: _Optional[int] = ..., annotations: _Optional[int] = ..., readers: _Optional[_Iterable[_Union[Position, _Mapping]]] = ..., producers: _Optional[_Iterable[str]] = ..., archived: _Optional[int] = ..., lacking: _Optional[str] = ..., damage: _Optional[str] = ...) -> None: ...

class Empty(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class Extent(_message.Message):
    __slots__ = ["offset", "position", "size"]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    offset: int
    position: int
    size: int
    def __init__(self, offset: _Optional[int] = ..., position: _Optional[int] = ..., size: _Optional[int] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ["confirmed", "dropped", "forwarder", "keep", "made", "name", "pieces", "process", "producer", "schema", "seen", "sent", "sporadic"]
    CONFIRMED_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    FORWARDER_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    MADE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    PIECES_FIELD_NUMBER: _ClassVar[int]
    PROCESS_FIELD_NUMBER: _ClassVar[int]
    PRODUCER_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    SEEN_FIELD_NUMBER: _ClassVar[int]
    SENT_FIELD_NUMBER: _ClassVar[int]
    SPORADIC_FIELD_NUMBER: _ClassVar[int]
    confirmed: int
    dropped: int
    forwarder: bool
    keep: int
    made: int
    name: str
    pieces: bool
    process: str
    producer: bytes
    schema: str
    seen: int
    sent: int
    sporadic: bool
    def __init__(self, producer: _Optional[bytes] = ..., schema: _Optional[str] = ..., confirmed: _Optional[int] = ..., sent: _Optional[int] = ..., seen: _Optional[int] = ..., dropped: _Optional[int] = ..., forwarder: bool = ..., pieces: bool = ..., keep: _Optional[int] = ..., name: _Optional[str] = ..., process: _Optional[str] = ..., made: _Optional[int] = ..., sporadic: bool = ...) -> None: ...

class Manage(_message.Message):
    __slots__ = ["dry_run", "remove", "repair", "seal", "token", "trim_offset", "trim_time", "unarchived"]
    DRY_RUN_FIELD_NUMBER: _ClassVar[int]
    REMOVE_FIELD_NUMBER: _ClassVar[int]
    REPAIR_FIELD_NUMBER: _ClassVar[int]
    SEAL_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    TRIM_OFFSET_FIELD_NUMBER: _ClassVar[int]
    TRIM_TIME_FIELD_NUMBER: _ClassVar[int]
    UNARCHIVED_FIELD_NUMBER: _ClassVar[int]
    dry_run: bool
    remove: Empty
    repair: Empty
    seal: Empty
    token: bytes
    trim_offset: int
    trim_time: int
    unarchived: bool
    def __init__(self, seal: _Optional[_Union[Empty, _Mapping]] = ..., trim_offset: _Optional[int] = ..., trim_time: _Optional[int] = ..., remove: _Optional[_Union[Empty, _Mapping]] = ..., repair: _Optional[_Union[Empty, _Mapping]] = ..., dry_run: bool = ..., token: _Optional[bytes] = ..., unarchived: bool = ...) -> None: ...

class Outline(_message.Message):
    __slots__ = ["extents", "foot", "head"]
    EXTENTS_FIELD_NUMBER: _ClassVar[int]
    FOOT_FIELD_NUMBER: _ClassVar[int]
    HEAD_FIELD_NUMBER: _ClassVar[int]
    extents: _containers.RepeatedCompositeFieldContainer[Extent]
    foot: bytes
    head: bytes
    def __init__(self, head: _Optional[bytes] = ..., extents: _Optional[_Iterable[_Union[Extent, _Mapping]]] = ..., foot: _Optional[bytes] = ...) -> None: ...

class Ping(_message.Message):
    __slots__ = ["dropped", "failed", "made", "sent", "wants"]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    FAILED_FIELD_NUMBER: _ClassVar[int]
    MADE_FIELD_NUMBER: _ClassVar[int]
    SENT_FIELD_NUMBER: _ClassVar[int]
    WANTS_FIELD_NUMBER: _ClassVar[int]
    dropped: int
    failed: bool
    made: int
    sent: int
    wants: int
    def __init__(self, sent: _Optional[int] = ..., dropped: _Optional[int] = ..., wants: _Optional[int] = ..., made: _Optional[int] = ..., failed: bool = ...) -> None: ...

class Position(_message.Message):
    __slots__ = ["json", "name", "offset"]
    JSON_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    json: str
    name: str
    offset: int
    def __init__(self, name: _Optional[str] = ..., offset: _Optional[int] = ..., json: _Optional[str] = ...) -> None: ...

class ProducerStatus(_message.Message):
    __slots__ = ["backlog", "dropped", "key", "name", "process", "rate", "samples", "since_heard", "since_sample", "state", "stream"]
    BACKLOG_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    PROCESS_FIELD_NUMBER: _ClassVar[int]
    RATE_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    SINCE_HEARD_FIELD_NUMBER: _ClassVar[int]
    SINCE_SAMPLE_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    STREAM_FIELD_NUMBER: _ClassVar[int]
    backlog: int
    dropped: int
    key: str
    name: str
    process: str
    rate: float
    samples: int
    since_heard: float
    since_sample: float
    state: str
    stream: str
    def __init__(self, stream: _Optional[str] = ..., name: _Optional[str] = ..., process: _Optional[str] = ..., key: _Optional[str] = ..., state: _Optional[str] = ..., samples: _Optional[int] = ..., rate: _Optional[float] = ..., backlog: _Optional[int] = ..., dropped: _Optional[int] = ..., since_heard: _Optional[float] = ..., since_sample: _Optional[float] = ...) -> None: ...

class Range(_message.Message):
    __slots__ = ["start", "stop"]
    START_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    start: int
    stop: int
    def __init__(self, start: _Optional[int] = ..., stop: _Optional[int] = ...) -> None: ...

class Read(_message.Message):
    __slots__ = ["columns", "keys", "start", "stop", "wait_ms"]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    WAIT_MS_FIELD_NUMBER: _ClassVar[int]
    columns: bool
    keys: _containers.RepeatedScalarFieldContainer[str]
    start: int
    stop: int
    wait_ms: int
    def __init__(self, start: _Optional[int] = ..., stop: _Optional[int] = ..., keys: _Optional[_Iterable[str]] = ..., wait_ms: _Optional[int] = ..., columns: bool = ...) -> None: ...

class Refusal(_message.Message):
    __slots__ = ["kind", "message", "start", "stop"]
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = []
    CORRUPTION: Refusal.Kind
    EXPIRED: Refusal.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    REFUSED: Refusal.Kind
    RETRY: Refusal.Kind
    SCHEMA: Refusal.Kind
    START_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    STORAGE: Refusal.Kind
    kind: Refusal.Kind
    message: str
    start: int
    stop: int
    def __init__(self, kind: _Optional[_Union[Refusal.Kind, str]] = ..., message: _Optional[str] = ..., start: _Optional[int] = ..., stop: _Optional[int] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ["ack", "block", "columns", "effect", "id", "offset", "outline", "piece_bytes", "positions", "producers", "refusal", "shards", "state", "streams", "welcome"]
    ACK_FIELD_NUMBER: _ClassVar[int]
    BLOCK_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    EFFECT_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    OUTLINE_FIELD_NUMBER: _ClassVar[int]
    PIECE_BYTES_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    PRODUCERS_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    STREAMS_FIELD_NUMBER: _ClassVar[int]
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    ack: Ack
    block: Block
    columns: int
    effect: Effect
    id: int
    offset: int
    outline: Outline
    piece_bytes: int
    positions: _containers.RepeatedCompositeFieldContainer[Position]
    producers: _containers.RepeatedCompositeFieldContainer[ProducerStatus]
    refusal: Refusal
    shards: _containers.RepeatedCompositeFieldContainer[Shard]
    state: State
    streams: _containers.RepeatedScalarFieldContainer[str]
    welcome: Welcome
    def __init__(self, id: _Optional[int] = ..., refusal: _Optional[_Union[Refusal, _Mapping]] = ..., state: _Optional[_Union[State, _Mapping]] = ..., welcome: _Optional[_Union[Welcome, _Mapping]] = ..., ack: _Optional[_Union[Ack, _Mapping]] = ..., block: _Optional[_Union[Block, _Mapping]] = ..., streams: _Optional[_Iterable[str]] = ..., offset: _Optional[int] = ..., shards: _Optional[_Iterable[_Union[Shard, _Mapping]]] = ..., positions: _Optional[_Iterable[_Union[Position, _Mapping]]] = ..., outline: _Optional[_Union[Outline, _Mapping]] = ..., piece_bytes: _Optional[int] = ..., columns: _Optional[int] = ..., producers: _Optional[_Iterable[_Union[ProducerStatus, _Mapping]]] = ..., effect: _Optional[_Union[Effect, _Mapping]] = ...) -> None: ...

class Request(_message.Message):
    __slots__ = ["annotate", "append", "bye", "commit", "extent", "fields", "finish", "gaps", "hello", "id", "identity", "list", "locate", "manage", "ping", "positions", "producers", "read", "shards", "steps", "stream", "take", "takes_outline", "terms", "times", "version", "watch"]
    ANNOTATE_FIELD_NUMBER: _ClassVar[int]
    APPEND_FIELD_NUMBER: _ClassVar[int]
    BYE_FIELD_NUMBER: _ClassVar[int]
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    EXTENT_FIELD_NUMBER: _ClassVar[int]
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    FINISH_FIELD_NUMBER: _ClassVar[int]
    GAPS_FIELD_NUMBER: _ClassVar[int]
    HELLO_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    LIST_FIELD_NUMBER: _ClassVar[int]
    LOCATE_FIELD_NUMBER: _ClassVar[int]
    MANAGE_FIELD_NUMBER: _ClassVar[int]
    PING_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    PRODUCERS_FIELD_NUMBER: _ClassVar[int]
    READ_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    STREAM_FIELD_NUMBER: _ClassVar[int]
    TAKES_OUTLINE_FIELD_NUMBER: _ClassVar[int]
    TAKE_FIELD_NUMBER: _ClassVar[int]
    TERMS_FIELD_NUMBER: _ClassVar[int]
    TIMES_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    WATCH_FIELD_NUMBER: _ClassVar[int]
    annotate: Annotate
    append: Append
    bye: Ping
    commit: Position
    extent: Extent
    fields: int
    finish: Empty
    gaps: Range
    hello: Hello
    id: int
    identity: bytes
    list: Empty
    locate: int
    manage: Manage
    ping: Ping
    positions: Empty
    producers: int
    read: Read
    shards: int
    steps: Range
    stream: str
    take: Take
    takes_outline: bool
    terms: bytes
    times: Empty
    version: int
    watch: Watch
    def __init__(self, version: _Optional[int] = ..., id: _Optional[int] = ..., stream: _Optional[str] = ..., identity: _Optional[bytes] = ..., fields: _Optional[int] = ..., terms: _Optional[bytes] = ..., takes_outline: bool = ..., hello: _Optional[_Union[Hello, _Mapping]] = ..., append: _Optional[_Union[Append, _Mapping]] = ..., ping: _Optional[_Union[Ping, _Mapping]] = ..., bye: _Optional[_Union[Ping, _Mapping]] = ..., finish: _Optional[_Union[Empty, _Mapping]] = ..., manage: _Optional[_Union[Manage, _Mapping]] = ..., list: _Optional[_Union[Empty, _Mapping]] = ..., watch: _Optional[_Union[Watch, _Mapping]] = ..., read: _Optional[_Union[Read, _Mapping]] = ..., take: _Optional[_Union[Take, _Mapping]] = ..., steps: _Optional[_Union[Range, _Mapping]] = ..., locate: _Optional[int] = ..., shards: _Optional[int] = ..., commit: _Optional[_Union[Position, _Mapping]] = ..., positions: _Optional[_Union[Empty, _Mapping]] = ..., gaps: _Optional[_Union[Range, _Mapping]] = ..., extent: _Optional[_Union[Extent, _Mapping]] = ..., times: _Optional[_Union[Empty, _Mapping]] = ..., annotate: _Optional[_Union[Annotate, _Mapping]] = ..., producers: _Optional[int] = ...) -> None: ...

class Shard(_message.Message):
    __slots__ = ["count", "ended", "fields", "first", "index_path", "lost", "path", "sealed", "size", "started"]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    FIRST_FIELD_NUMBER: _ClassVar[int]
    INDEX_PATH_FIELD_NUMBER: _ClassVar[int]
    LOST_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    SEALED_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    STARTED_FIELD_NUMBER: _ClassVar[int]
    count: int
    ended: int
    fields: int
    first: int
    index_path: bytes
    lost: int
    path: bytes
    sealed: bool
    size: int
    started: int
    def __init__(self, path: _Optional[bytes] = ..., index_path: _Optional[bytes] = ..., first: _Optional[int] = ..., count: _Optional[int] = ..., size: _Optional[int] = ..., sealed: bool = ..., fields: _Optional[int] = ..., lost: _Optional[int] = ..., started: _Optional[int] = ..., ended: _Optional[int] = ...) -> None: ...

class State(_message.Message):
    __slots__ = ["end", "finished", "first", "identity", "schema", "terms"]
    END_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    FIRST_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    TERMS_FIELD_NUMBER: _ClassVar[int]
    end: int
    finished: bool
    first: int
    identity: bytes
    schema: str
    terms: Terms
    def __init__(self, identity: _Optional[bytes] = ..., schema: _Optional[str] = ..., first: _Optional[int] = ..., end: _Optional[int] = ..., finished: bool = ..., terms: _Optional[_Union[Terms, _Mapping]] = ...) -> None: ...

class Take(_message.Message):
    __slots__ = ["keys"]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    keys: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, keys: _Optional[_Iterable[str]] = ...) -> None: ...

class Terms(_message.Message):
    __slots__ = ["table"]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    table: bytes
    def __init__(self, table: _Optional[bytes] = ...) -> None: ...

class Watch(_message.Message):
    __slots__ = ["until", "wait_ms"]
    UNTIL_FIELD_NUMBER: _ClassVar[int]
    WAIT_MS_FIELD_NUMBER: _ClassVar[int]
    until: int
    wait_ms: int
    def __init__(self, until: _Optional[int] = ..., wait_ms: _Optional[int] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ["answers_bye", "expected", "mark", "message_bytes", "message_samples", "piece_bytes", "reader", "sample_bytes", "takes_keep", "takes_options"]
    ANSWERS_BYE_FIELD_NUMBER: _ClassVar[int]
    EXPECTED_FIELD_NUMBER: _ClassVar[int]
    MARK_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_SAMPLES_FIELD_NUMBER: _ClassVar[int]
    PIECE_BYTES_FIELD_NUMBER: _ClassVar[int]
    READER_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_BYTES_FIELD_NUMBER: _ClassVar[int]
    TAKES_KEEP_FIELD_NUMBER: _ClassVar[int]
    TAKES_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    answers_bye: bool
    expected: int
    mark: bytes
    message_bytes: int
    message_samples: int
    piece_bytes: int
    reader: str
    sample_bytes: int
    takes_keep: bool
    takes_options: bool
    def __init__(self, expected: _Optional[int] = ..., sample_bytes: _Optional[int] = ..., message_bytes: _Optional[int] = ..., message_samples: _Optional[int] = ..., mark: _Optional[bytes] = ..., piece_bytes: _Optional[int] = ..., takes_keep: bool = ..., takes_options: bool = ..., answers_bye: bool = ..., reader: _Optional[str] = ...) -> None: ...
