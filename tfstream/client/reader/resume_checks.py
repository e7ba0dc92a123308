"""Whether a position holds for a reader and its sources. Each refusal says how to go on."""

from __future__ import annotations

from tfstream.client.reader.position import Position
from tfstream.client.reader.share import ReaderShare
from tfstream.client.reader.source_range import SourceRange
from tfstream.client.sources.feed import Feed
from tfstream.client.sources.source_set import SourceSet
from tfstream.client.waiting import log
from tfstream.errors import BadArgument, StorageError
from tfstream.store.state import StreamState


def position_in(sources: SourceSet, feed: Feed, position: Position, state: StreamState) -> Position | None:
    """`position`, if it names this source's stream and still holds there. None for a source that is new to it."""
    if state.identity.hex() not in position.offsets:
        if not sources.many:
            same = position.stream == sources.stream
            other = "another stream of that name" if same else f"the stream {position.stream!r:.150}"
            raise StorageError(f"this position is not in {feed}, but in {other}. Start from 'earliest'")
        outcome = "read from its oldest sample" if position.shuffle is None else "no part of this shuffled range"
        log.warning("tfstream: %s is new to the position, and is %s", feed, outcome)
        return None
    check_history(feed, position, state)
    return position


def check_history(feed: Feed, position: Position, state: StreamState) -> None:
    """Raises unless the stream still has the samples that it had up to its offset in `position`."""
    offset = position.offsets[state.identity.hex()]
    if offset > state.end:
        raise StorageError(
            f"this position is at offset {offset}, but {feed} ends at {state.end}. "
            "Was it restored from an older copy? Start from an offset instead"
        )
    term = position.terms.get(state.identity.hex())
    if term is not None and state.terms.contradict(offset, term):
        raise StorageError(
            f"this position is at offset {offset}, but {feed} has other samples below it than it had. "
            "Was it restored from an older copy? Resume from an earlier position, or start from an offset"
        )


def check_seed(position: Position, seed: int | None) -> None:
    if position.shuffle is not None and position.shuffle != seed:
        raise BadArgument(
            f"this position is in a pass with shuffle={position.shuffle}, not {seed}. "
            "Resume with the same seed, or leave out the position to begin a new pass"
        )


def unplaced(sources: SourceSet, parts: list[SourceRange], position: Position) -> StorageError | None:
    """The error to raise if the position names a stream that none of the sources holds."""
    if not any(part.resumed for part in parts):
        return StorageError(f"this position belongs to none of the sources of {sources}")
    missing = position.offsets.keys() - {part.identity for part in parts}
    if not missing or position.shuffle is not None:
        return None
    return StorageError(
        f"this position covers {len(position.offsets)} streams, and {sources} lacks {len(missing)} of them. "
        "Was a source left out, or its stream replaced? List it. To give up its unread samples, "
        f"name the position once for each source: start=[position] * {len(parts)}"
    )


def not_the_owner(parts: list[SourceRange], owner: ReaderShare) -> BadArgument:
    offsets = [part.start if part.resolved else "earliest" for part in parts]
    worker = f", in one of {owner.workers} loader workers" if owner.workers > 1 else ""
    return BadArgument(
        f"this position holds only for rank {owner.rank} of {owner.world_size} with batch_size={owner.batch_size}"
        f"{worker}: each rank and worker that follows many sources takes them in an order of its own. "
        "Give each rank its own position back, with at most one loader worker. Or commit on every rank and resume "
        "from 'committed'. With follow=False or a stop, or one stream gathered by `tfstream forward`, one position "
        f"holds for all. To go on from this one and accept skipped and repeated samples, use start={offsets!r:.400}"
    )
