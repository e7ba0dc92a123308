from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Commit(_message.Message):
    __slots__ = ["first", "joined", "marks", "numbers", "position", "producers", "runs", "steps", "term", "time"]
    FIRST_FIELD_NUMBER: _ClassVar[int]
    JOINED_FIELD_NUMBER: _ClassVar[int]
    MARKS_FIELD_NUMBER: _ClassVar[int]
    NUMBERS_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    PRODUCERS_FIELD_NUMBER: _ClassVar[int]
    RUNS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    TERM_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    first: int
    joined: _containers.RepeatedCompositeFieldContainer[Producer]
    marks: _containers.RepeatedScalarFieldContainer[bytes]
    numbers: _containers.RepeatedScalarFieldContainer[int]
    position: int
    producers: _containers.RepeatedScalarFieldContainer[int]
    runs: Runs
    steps: bytes
    term: int
    time: int
    def __init__(self, first: _Optional[int] = ..., position: _Optional[int] = ..., time: _Optional[int] = ..., runs: _Optional[_Union[Runs, _Mapping]] = ..., joined: _Optional[_Iterable[_Union[Producer, _Mapping]]] = ..., producers: _Optional[_Iterable[int]] = ..., numbers: _Optional[_Iterable[int]] = ..., steps: _Optional[bytes] = ..., marks: _Optional[_Iterable[bytes]] = ..., term: _Optional[int] = ...) -> None: ...

class Entry(_message.Message):
    __slots__ = ["commit", "size", "summary", "terms"]
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    TERMS_FIELD_NUMBER: _ClassVar[int]
    commit: Commit
    size: int
    summary: Summary
    terms: bytes
    def __init__(self, commit: _Optional[_Union[Commit, _Mapping]] = ..., summary: _Optional[_Union[Summary, _Mapping]] = ..., terms: _Optional[bytes] = ..., size: _Optional[int] = ...) -> None: ...

class Header(_message.Message):
    __slots__ = ["boot", "finished", "first", "forgotten_before", "forgotten_forwarders_before", "identity", "keep", "producers", "setbacks", "terms", "time", "uptime", "version"]
    BOOT_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    FIRST_FIELD_NUMBER: _ClassVar[int]
    FORGOTTEN_BEFORE_FIELD_NUMBER: _ClassVar[int]
    FORGOTTEN_FORWARDERS_BEFORE_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    PRODUCERS_FIELD_NUMBER: _ClassVar[int]
    SETBACKS_FIELD_NUMBER: _ClassVar[int]
    TERMS_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    UPTIME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    boot: bytes
    finished: bool
    first: int
    forgotten_before: int
    forgotten_forwarders_before: int
    identity: bytes
    keep: int
    producers: _containers.RepeatedCompositeFieldContainer[Producer]
    setbacks: _containers.RepeatedCompositeFieldContainer[Setback]
    terms: bytes
    time: int
    uptime: int
    version: int
    def __init__(self, version: _Optional[int] = ..., identity: _Optional[bytes] = ..., first: _Optional[int] = ..., time: _Optional[int] = ..., producers: _Optional[_Iterable[_Union[Producer, _Mapping]]] = ..., forgotten_before: _Optional[int] = ..., forgotten_forwarders_before: _Optional[int] = ..., finished: bool = ..., boot: _Optional[bytes] = ..., uptime: _Optional[int] = ..., setbacks: _Optional[_Iterable[_Union[Setback, _Mapping]]] = ..., keep: _Optional[int] = ..., terms: _Optional[bytes] = ...) -> None: ...

class Producer(_message.Message):
    __slots__ = ["end", "forwarder", "id", "mark", "number"]
    END_FIELD_NUMBER: _ClassVar[int]
    FORWARDER_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    MARK_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    end: int
    forwarder: bool
    id: bytes
    mark: bytes
    number: int
    def __init__(self, id: _Optional[bytes] = ..., number: _Optional[int] = ..., end: _Optional[int] = ..., forwarder: bool = ..., mark: _Optional[bytes] = ...) -> None: ...

class Runs(_message.Message):
    __slots__ = ["repeats", "sizes"]
    REPEATS_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    repeats: _containers.RepeatedScalarFieldContainer[int]
    sizes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, sizes: _Optional[_Iterable[int]] = ..., repeats: _Optional[_Iterable[int]] = ...) -> None: ...

class Setback(_message.Message):
    __slots__ = ["after", "before", "offset"]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    BEFORE_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    after: int
    before: int
    offset: int
    def __init__(self, offset: _Optional[int] = ..., before: _Optional[int] = ..., after: _Optional[int] = ...) -> None: ...

class Summary(_message.Message):
    __slots__ = ["ended", "fields", "first", "identity", "runs", "started"]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    FIRST_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    RUNS_FIELD_NUMBER: _ClassVar[int]
    STARTED_FIELD_NUMBER: _ClassVar[int]
    ended: int
    fields: int
    first: int
    identity: bytes
    runs: Runs
    started: int
    def __init__(self, identity: _Optional[bytes] = ..., first: _Optional[int] = ..., runs: _Optional[_Union[Runs, _Mapping]] = ..., started: _Optional[int] = ..., ended: _Optional[int] = ..., fields: _Optional[int] = ...) -> None: ...
