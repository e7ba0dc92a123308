"""The stored value of a video field, and the codec of one chain."""

import io
import random
import subprocess
import sys

import av
import numpy as np
import pytest

from tests.filming import SHAPE, frame, is_close
from tfstream import CorruptionError, Field, SchemaError, tfrecord
from tfstream.schema.encoding_table import encoding_of
from tfstream.schema.video import stored
from tfstream.schema.video.codec import ChainDecoder, ChainEncoder

FIELD = Field("uint8", SHAPE, encoding="h264", options={"keyframes": 4})


def filmed(field=FIELD, count=6, episode=0):
    encoder = ChainEncoder(field)
    return [encoder.encode(frame(episode, step, shape=field.shape)) for step in range(count)]


def with_packet(value, packet):
    return stored.build(stored.parse(value)[0], bytes(packet))


@pytest.mark.parametrize(
    "shape", [(1, 1, 3), (1, 9), (7, 2, 1), (15, 17, 3), (33, 70, 3), (84, 84), (2, 8192, 3), (8191, 1)], ids=str
)
def test_any_size_comes_back_the_same_in_order_and_at_random(shape):
    field = Field("uint8", shape, encoding="h264", options={"keyframes": 4})
    values, decoder = filmed(field), ChainDecoder(field)
    assert [stored.parse(value)[0].back for value in values] == [0, 1, 2, 3, 0, 1]
    in_order = [decoder.decode(value) for value in values]
    for step in (5, 2, 3, 0):
        assert is_close(in_order[step], frame(0, step, shape=shape))
        for each in (decoder, ChainDecoder(field)):
            for value in values[step - step % 4 : step + 1]:
                each.advance(value)
            assert np.array_equal(each.pixels(), in_order[step])


def test_frames_in_any_memory_order_are_the_same_and_stay_untouched():
    pixels = frame(0, 0)
    pixels.flags.writeable = False
    flipped = pixels[::-1, :, ::-1].copy()[::-1, :, ::-1]
    values = [ChainEncoder(FIELD).encode(each) for each in (pixels, np.asfortranarray(pixels), flipped)]
    assert len({bytes(stored.parse(value)[1]) for value in values}) == 1


@pytest.mark.parametrize("crf", [1, 51])
def test_noise_and_cuts_make_no_keyframe_and_stay_within_the_packet_limit(crf):
    field = Field("uint8", (128, 128, 3), encoding="h264", options={"crf": crf, "keyframes": 1000})
    encoder, decoder, rng = ChainEncoder(field), ChainDecoder(field), np.random.default_rng(0)
    for step in range(40):
        noise = rng.integers(0, 2, (64, 64, 3), np.uint8).repeat(2, 0).repeat(2, 1) ^ rng.integers(0, 2, (128, 128, 1))
        decoder.advance(encoder.encode((255 * noise * (step % 10 > 7)).astype(np.uint8)))
        assert decoder.last.back == step


def test_the_longest_chain_decodes():
    field = Field("uint8", (16, 16), encoding="h264", options={"keyframes": stored.LONGEST_CHAIN})
    encoder, decoder = ChainEncoder(field), ChainDecoder(field)
    for step in range(stored.LONGEST_CHAIN + 1):
        decoder.advance(encoder.encode(np.full((16, 16), step % 200, np.uint8)))
        assert decoder.last.back == step % stored.LONGEST_CHAIN


def test_crf_trades_size_for_quality():
    sizes = [sum(map(len, filmed(Field("uint8", SHAPE, encoding="h264", options={"crf": n})))) for n in (5, 20, 40)]
    assert sizes[0] > sizes[1] > sizes[2]


@pytest.mark.parametrize("colour", [(255, 0, 0), (0, 255, 0), (0, 0, 255), (0, 0, 0), (255, 255, 255), (90, 140, 30)])
def test_a_player_that_is_given_the_packets_sees_the_same_colours(colour):
    value = ChainEncoder(FIELD).encode(np.full(SHAPE, colour, np.uint8))
    with av.open(io.BytesIO(stored.parse(value)[1]), format="h264") as file:
        (played,) = file.decode()
    assert (played.format.name, played.colorspace, played.color_range) == ("yuv420p", 6, 1)
    for pixels in (played.to_ndarray(format="rgb24"), ChainDecoder(FIELD).decode(value)):
        assert np.abs(pixels.astype(int) - colour).max() <= 3


def test_a_decoder_takes_only_a_keyframe_or_the_next_frame_of_its_chain():
    own, other, decoder = filmed(), filmed(episode=1), ChainDecoder(FIELD)
    for wrong in (own[1], own[3], other[2], own[5]):
        decoder.advance(own[0])
        decoder.advance(own[1])
        with pytest.raises(CorruptionError, match="cannot be decoded without"):
            decoder.advance(wrong)
        with pytest.raises(CorruptionError, match="cannot be decoded without"):
            decoder.advance(own[2])


def test_a_lone_value_unpacks_only_if_it_is_a_keyframe():
    encoding = encoding_of(FIELD)
    assert is_close(encoding.unpack(FIELD, encoding.pack(FIELD, frame(0, 0)), SHAPE), frame(0, 0))
    with pytest.raises(SchemaError, match=r"needs the 2 before it.*Reader"):
        encoding.unpack(FIELD, filmed()[2], SHAPE)


def test_an_empty_value_is_the_default_if_there_is_one():
    assert (ChainDecoder(Field("uint8", SHAPE, encoding="h264", default=7)).decode(b"") == 7).all()
    with pytest.raises(CorruptionError, match="no default"):
        ChainDecoder(FIELD).decode(b"")


def test_every_flipped_bit_and_every_cut_is_refused():
    value = filmed()[0]
    flips = [value[:n] + bytes([value[n] ^ 1 << n % 8]) + value[n + 1 :] for n in range(len(value))]
    for damaged in flips + [value[:n] for n in range(1, len(value))]:
        with pytest.raises(CorruptionError, match="checksum"):
            stored.parse(damaged)


def test_packets_with_a_sound_checksum_are_checked_too():
    key, later = filmed(count=2)
    packet = bytes(stored.parse(key)[1])
    huge = packet[:8] + int("1010110010110100" + 2 * ("0" * 10 + "1" + "0" * 10) + "111111", 2).to_bytes(8, "big")
    cases = {
        "about 16384 x 16384 pixels": with_packet(key, huge + packet[packet.index(b"\0\0\1\x68") :]),
        "about 48 x 32 pixels": filmed(Field("uint8", (48, 32, 3), encoding="h264"), 1)[0],
        r"shape \(30, 48\) is not": filmed(Field("uint8", (30, 48, 3), encoding="h264"), 1)[0],
        "over the limit of 7168": with_packet(key, packet + bytes(7168)),
        "not one keyframe": with_packet(key, packet * 2),
        "it is not one key": with_packet(key, stored.parse(later)[1]),
        "a damaged video frame": with_packet(key, packet[:-40]),
        "over the limit of 999": stored.build(stored.Header(1, 1000), packet),
    }
    for message, value in cases.items():
        with pytest.raises(CorruptionError, match=message):
            ChainDecoder(FIELD).decode(value)


def test_a_decoder_is_right_again_after_any_damage():
    values, rng, decoder = filmed(count=3), random.Random(0), ChainDecoder(FIELD)
    right = [decoder.decode(value) for value in values]
    refused = 0
    for _ in range(200):
        step = rng.randrange(3)
        packet = bytearray(stored.parse(values[step])[1])
        packet[rng.randrange(len(packet))] ^= 1 << rng.randrange(8)
        try:
            for value in [*values[:step], with_packet(values[step], packet)]:
                assert decoder.decode(value).shape == SHAPE
        except CorruptionError:
            refused += 1
        assert np.array_equal([decoder.decode(value) for value in values], right)
    assert refused > 50


@pytest.mark.parametrize(
    ("dtype", "shape", "options", "message"),
    [
        ("float32", SHAPE, {}, "holds uint8, not float32"),
        ("bytes", (), {}, "holds uint8, not bytes"),
        ("uint8", (3, 32, 48), {}, r"Use \(height, width, 3\)"),
        ("uint8", (32, 48, 4), {}, r"Use \(height, width, 3\)"),
        ("uint8", (32,), {}, r"Use \(height, width, 3\)"),
        ("uint8", (None, 48, 3), {}, "needs a fixed shape"),
        ("uint8", (0, 48, 3), {}, "sides of 1 to 8192"),
        ("uint8", (8, 8193, 3), {}, "sides of 1 to 8192"),
        ("uint8", SHAPE, {"quality": 5}, "unknown option 'quality'.*takes crf, keyframes"),
        ("uint8", SHAPE, {"keyframes": 0}, "from 1 to 1000"),
    ],
)
def test_a_field_that_cannot_be_video_is_refused_with_the_cure(dtype, shape, options, message):
    with pytest.raises(SchemaError, match=message):
        Field(dtype, shape, encoding="h264", options=options)


def test_a_file_refuses_video(tmp_path):
    with pytest.raises(SchemaError, match=r"front: video is written only to streams.*encoding='jpeg'"):
        tfrecord.write(tmp_path / "a.tfrecord", [{"front": frame(0, 0)}], schema={"front": FIELD})
    assert not list(tmp_path.iterdir())


def test_an_old_pyav_is_refused_with_the_cure(monkeypatch):
    monkeypatch.setattr(av, "__version__", "15.1.0")
    with pytest.raises(SchemaError, match="needs PyAV 17 or later"):
        ChainDecoder(FIELD)


def test_without_pyav_a_producer_gives_the_cure_and_makes_no_stream(tmp_path):
    script = """
import sys
sys.modules["av"] = None
import numpy, tfstream
with tfstream.Producer(sys.argv[1], "s", schema={"c": tfstream.Field("uint8", (2, 2), encoding="h264")}) as producer:
    producer.send({"c": numpy.zeros((2, 2), "uint8"), "episode_id": 0, "step": 0})
"""
    error = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True).stderr
    assert error.splitlines()[-1].endswith("c: video needs the PyAV package: pip install 'tfstream[video]'")
    assert not list(tmp_path.rglob("*.journal"))
