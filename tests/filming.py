"""Video for tests. A frame follows from its episode, its step and its camera, so any frame can be checked alone."""

import contextlib

import numpy as np

from tfstream import Field
from tfstream.schema.encoding_table import video_keys
from tfstream.schema.video import stored
from tfstream.schema.video.codec import ChainDecoder
from tfstream.store.read.root_source import RootSource
from tfstream.tfrecord.codec.decoder import Decoder

SHAPE = (32, 48, 3)
CAMERAS = ("front", "wrist")


def schema(keyframes=4, shape=SHAPE):
    return {key: Field("uint8", shape, encoding="h264", options={"keyframes": keyframes}) for key in CAMERAS}


def frame(episode, step, camera="front", shape=SHAPE):
    """Waves that drift. Neighbouring steps are alike enough to be predicted, and unlike enough to be told apart."""
    y, x = np.ogrid[: shape[0], : shape[1]]
    phase = np.random.default_rng([episode, len(camera), ord(camera[0])]).uniform(0, 7, 3)
    grey = 128 + 45 * np.sin((x + 3 * step) / 5 + phase[0]) + 45 * np.cos((y + 2 * step) / 6 + phase[1])
    if shape[2:] == (3,):
        grey = grey[..., None] + 25 * np.sin(phase + np.arange(3))
    return grey.astype(np.uint8).reshape(shape)


def sample(episode, step, is_last=False):
    frames = {key: frame(episode, step, key) for key in CAMERAS}
    return {**frames, "episode_id": episode, "step": step, "is_last": is_last}


def batch(steps):
    """The columns of some `(episode, step)` or `(episode, step, is_last)`."""
    samples = [sample(*each) for each in steps]
    return {key: np.array([each[key] for each in samples]) for key in samples[0]}


def is_close(pixels, original):
    """The codec's loss is about 2 levels. A frame one step away differs by about 16."""
    return pixels.shape == original.shape and np.abs(pixels.astype(int) - original).mean() < 5


def assert_right(columns):
    for row, (episode, step) in enumerate(zip(columns["episode_id"].tolist(), columns["step"].tolist(), strict=True)):
        for key in CAMERAS:
            assert is_close(columns[key][row], frame(episode, step, key)), f"{key} of step {step} of {episode} is wrong"


def stored_columns(root, stream="s"):
    """The stream's fields, and its columns with video as stored values."""
    with contextlib.closing(RootSource(root, stream)) as source:
        state = source.refresh()
        decoder = Decoder(state.schema, packed=video_keys(state.schema.fields))
        columns = decoder.decode(source.take(np.arange(state.first, state.end)))
    return state.schema.fields, columns


def audit(root, stream="s", original=frame):
    """Checks that every chain is whole, keeps to its episode and has right pixels. Returns each camera's `back`s."""
    fields, columns = stored_columns(root, stream)
    steps = list(zip(columns["episode_id"].tolist(), columns["step"].tolist(), strict=True))
    backs = {}
    for key in video_keys(fields):
        chains = {}
        backs[key] = []
        for (episode, step), value in zip(steps, columns[key], strict=True):
            header = stored.parse(value)[0]
            backs[key].append(header.back)
            if value:
                chains.setdefault((header.chain, episode, step - header.back), []).append(value)
        decoder = ChainDecoder(fields[key])
        for (_, episode, first), values in chains.items():
            for step, value in enumerate(values, first):
                assert is_close(decoder.decode(value), original(episode, step, key)), (key, episode, step)
    return backs
