"""Episodes in flat rows, which columns mark: where one starts, where one ends, or which one a row belongs to."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfstream.datasets.episode_keys import WHOLE_NUMBER
from tfstream.datasets.inputs.base import EpisodeOptions, Input, InputRequest
from tfstream.datasets.inputs.episodes import EpisodeInput, SourceEpisode, distinct_id, fingerprint, widened
from tfstream.errors import BadArgument, RefusedError, SchemaError
from tfstream.schema.batch import Array, Columns
from tfstream.schema.packer import batch_length
from tfstream.store.state import has_steps

NO_START = "Inputs whose first row has no start mark, and is taken as a first step"
NO_END = "Inputs whose last row has no end mark, so that their last episode is incomplete"


class Marks(NamedTuple):
    """The columns that mark episodes. A start or an end is the key of a flag, or KEY=NUMBER."""

    starts: Sequence[str] = ()
    ends: Sequence[str] = ()
    ids: Sequence[str] = ()  # at most one

    @property
    def keys(self) -> list[str]:
        return [mark.partition("=")[0] for mark in (*self.starts, *self.ends, *self.ids)]


_D4RL = Marks(ends=["terminals", "timeouts"])
_USUAL = [
    Marks(starts=["episode_starts"]),  # Stable-Baselines
    _D4RL,
    *(Marks(ids=[key]) for key in ("episode_id", "episode_index", "episode")),
]


class Cuts(NamedTuple):
    stops: list[int]  # for each episode, the row after its last
    started: bool = True  # false if the first row should have a mark, and has none
    ended: bool = True  # the same for the last row


def _named(options: EpisodeOptions) -> Marks:
    return Marks(*([key.strip("/") for key in given or ()] for given in (options.episode_start, options.episode_end)))


def marks_among(keys: Collection[str], options: EpisodeOptions, where: str) -> Marks:
    """The marks that the user named, or else those that have their usual names."""
    named = _named(options)
    for key in named.keys:
        if key not in keys:
            raise BadArgument(f"{where} has no field {key!r:.200} to mark episodes. It has {', '.join(keys):.1000}")
    return named if named.keys else next((marks for marks in _USUAL if all(k in keys for k in marks.keys)), named)


def find_cuts(blocks: Iterable[Columns], marks: Marks, where: str) -> Cuts:
    stops: list[int] = []
    seen: set[Any] = set()
    first = 0
    started = ended = False
    last_id = None
    for block in filter(batch_length, blocks):
        count = batch_length(block)
        starts = _any_marked(block, marks.starts, first, where)
        ends = _any_marked(block, marks.ends, first, where)
        for key in marks.ids:
            for row, id in enumerate(_one_each(block[key], key, where).tolist()):
                if id != last_id:
                    if id in seen or id != id:
                        raise SchemaError(
                            f"{where}: {key} is {id!r:.80} in row {first + row}, so an episode's rows are not "
                            f"together. Sort the rows, or convert them as they are with --fields episode_id={key},..."
                        )
                    starts[row] = True
                    seen.add(last_id := id)
        if not first:
            started = bool(starts[0])
        elif ended:
            starts[0] = True
        starts[1:] |= ends[:-1]
        stops += [row for row in (first + np.flatnonzero(starts)).tolist() if row]
        ended = bool(ends[-1])
        first += count
    stops.append(first)
    # Three episodes of one step in a row, among longer ones.
    if set(marks.ends) == set(_D4RL.ends) and len(stops) < first and 3 in np.subtract(stops[3:], stops[:-3]):
        raise RefusedError(
            f"{where}: the end marks stay true for several rows, which would give episodes of one step. If terminals "
            "means being at the goal, as in AntMaze, give --episode-end timeouts. If each does end an episode, give "
            "--episode-end terminals=1,timeouts"
        )
    return Cuts(stops, started or not marks.starts, ended or not marks.ends)


def _any_marked(block: Columns, marks: Sequence[str], first: int, where: str) -> Array:
    marked = np.zeros(batch_length(block), bool)
    for key, _, number in (mark.partition("=") for mark in marks):
        column = _one_each(block[key], key, where)
        if number and column.dtype == object and all(isinstance(v, bytes) and len(v) == 4 for v in column):
            column = np.frombuffer(b"".join(column), "<i4")  # as TF-Agents stores an int32
        if number and (column.dtype.kind not in "biuf" or not WHOLE_NUMBER.fullmatch(number)):
            raise BadArgument(
                f"the mark {key}={number:.80} must compare a field of numbers with a whole number, and {key} holds "
                f"values such as {column[:1].tolist()[0]!r:.80}"
            )
        column = column == float(number) if number else column
        for row in np.flatnonzero((column != 0) & (column != 1))[:1]:
            raise SchemaError(
                f"{where}: {key} is {column.tolist()[row]!r:.80} in row {first + row}, and a mark is true or false. "
                f"If one number marks the row, give it as {key}=NUMBER"
            )
        marked |= column.astype(bool)
    return marked


def _one_each(column: Any, key: str, where: str) -> Array:
    values: Array = np.asarray(column)
    if values.size != len(values) or (values.dtype == object and any(np.size(value) != 1 for value in values)):
        raise SchemaError(f"{where}: {key} does not have one value in each row, so it cannot mark episodes")
    return values.reshape(-1)


def hint_at_episodes(source: Input) -> Input:
    """For an input that is read with no option about episodes."""
    marks = marks_among(source.schema.fields, EpisodeOptions(), "")
    if (marks.starts or marks.ends) and not has_steps(source.schema):
        source.notes.append(
            f"The rows are not cut into episodes. To cut at {' and '.join(marks.keys)}, give --episodes"
        )
    return source


def open_marked(request: InputRequest, opener: Callable[[InputRequest], Input]) -> Input:
    """Opens an input of any kind with its marks, whatever --fields says, and cuts it into episodes."""
    named = _named(request.episodes).keys
    inner = copy.copy(request)
    inner.choice = widened(request.choice, [*named, "step", *(key for marks in _USUAL for key in marks.keys)])
    source = opener(inner)
    if isinstance(source, EpisodeInput) and named:
        raise BadArgument(f"{request.paths[0]} has episodes already. Leave out --episode-start and --episode-end")
    if isinstance(source, EpisodeInput) or (not named and has_steps(source.schema)):
        return source
    return MarkedRows(source, request)


class MarkedRows(EpisodeInput):
    """The rows of another input. If that has `rows_by_file`, no episode goes on from one file into the next."""

    def __init__(self, source: Input, request: InputRequest) -> None:
        super().__init__()
        self.counts = source.counts
        self.info = source.info
        self.notes = source.notes
        self.skipped = source.skipped
        self.decoded = source.decoded
        self._source = source
        self._parts: dict[str, list[tuple[int, Cuts]]] = {}  # by split: an id for each part, and its episodes
        marks = marks_among(source.schema.fields, request.episodes, request.paths[0])
        if not marks.keys and not source.rows_by_file:
            raise RefusedError(
                f"nothing in {request.paths[0]} says where its episodes are. Name the field with --episode-start or "
                f"--episode-end. It has {', '.join(source.schema.fields):.1000}"
            )
        cuts_of = {}
        taken: set[int] = set()
        for split, count in source.counts.items():
            parts = [([path], rows) for path, rows in source.rows_by_file.items()]
            parts = parts or [(request.dataset.files(split) if request.dataset else request.files, count)]
            rows = _Rows(source.blocks(split))
            self._parts[split] = []
            for paths, size in parts:
                if size:
                    cuts = find_cuts(rows.take(size), marks, paths[0]) if marks.keys else Cuts([size])
                    cuts_of[paths[0]] = cuts
                    self._parts[split].append((distinct_id(fingerprint(paths), "", taken), cuts))
        self.note(NO_START, [path for path, cuts in cuts_of.items() if not cuts.started])
        self.note(NO_END, [path for path, cuts in cuts_of.items() if not cuts.ended])
        self.declare(source.schema, {})

    def episodes(self, split: str) -> Iterator[SourceEpisode]:
        rows = _Rows(self._source.blocks(split))
        numbers = itertools.count()
        for part, cuts in self._parts[split]:
            for start, stop in itertools.pairwise([0, *cuts.stops]):
                ended = cuts.ended or stop < cuts.stops[-1]
                id = distinct_id(b"", f"{part} {start}", set())
                yield SourceEpisode(str(next(numbers)), b"", rows.take(stop - start), ended=ended, id=id)


class _Rows:
    """Cuts blocks of rows anew."""

    def __init__(self, blocks: Iterable[Any]) -> None:
        self._blocks = iter(blocks)
        self._block: Columns = {}
        self._start = self._stop = 0

    def take(self, count: int) -> Iterator[Columns]:
        """The next rows."""
        while count:
            if self._start == self._stop:
                if (block := next(self._blocks, None)) is None:
                    return
                self._block = block
                self._start = 0
                self._stop = batch_length(block)
            start = self._start
            self._start = min(start + count, self._stop)
            count -= self._start - start
            yield {key: column[start : self._start] for key, column in self._block.items()}
