"""What `export` hands to a format that is not TFRecord: the selected samples, and a folder to fill."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tfstream.datasets.metadata import Metadata
from tfstream.datasets.stream_range import StreamRange
from tfstream.schema.batch import Array, Columns
from tfstream.schema.schema import Schema
from tfstream.store.format.annotation import Value


@dataclass(frozen=True)
class SelectedEpisode:
    """A complete episode, of which `where` selects at least one step."""

    id: int  # signed, as the journal has it
    split: str
    annotations: dict[str, Value]
    offsets: Array  # of all its steps, in their order
    range: StreamRange

    def __len__(self) -> int:
        return len(self.offsets)

    def blocks(self, keys: Collection[str] | None = None, packed: Collection[str] = ()) -> Iterator[Columns]:
        """Its steps in order, a few MiB at a time. It may be called any number of times.

        `keys` are the only fields to read: any of the stream's, exported or not. The encoded fields in `packed` give
        their stored `bytes`, such as a JPEG file or a value of `video.stored`, and None for the field's default.
        """
        return (columns for _, columns in self.range.blocks(self.offsets, keys, packed))


class SampleBlock(NamedTuple):
    """A few MiB of the samples of one stream, in its order."""

    stream: int  # its index among the export's streams
    offsets: Array
    splits: Array  # for each sample, an index into `Export.splits`
    columns: Columns


class ShardOptions(NamedTuple):
    bytes: int  # at most, in one file
    samples: int
    compression: str | None


@dataclass(frozen=True)
class Export:
    """The argument of a format's `write(export, **options)`, which returns each split's count of samples or episodes.

    `write` only fills `stage`. Its files are synced, and appear under the dataset's name, after it has returned.
    """

    stage: str
    schema: Schema  # of the fields to export, as the streams have them. For single samples, video is images
    whole_schema: Schema  # with the fields that `fields` left out
    splits: list[str]  # none is empty
    metadata: Metadata  # the name and `info`
    # For a format `by_episode`: the episodes of all splits, stream by stream, in the order in which they began.
    # Each call lists them again, from the journals.
    episodes: Callable[[], Iterator[SelectedEpisode]]
    progress: Callable[[int], object]  # for such a format: takes the number of steps written since the last call
    # For any other format: all samples, once. The encoded fields that it is given stay `bytes`.
    samples: Callable[[Collection[str]], Iterator[SampleBlock]]
    streams: int  # how many are exported
    shards: ShardOptions
    notes: list[str]  # `write` adds what the user should know of its choices
