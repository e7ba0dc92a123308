"""Memory is bounded by what samples take once they are decoded, which can be far more than their records."""

import tracemalloc
from itertools import islice

import numpy as np
import pytest

from tests.client.reading import numbers, write
from tfstream import Field, Reader, datasets, limits, tfrecord

COUNT = 600
IMAGE = np.zeros((500, 500), np.uint8)
MOST = 40 * limits.MIB  # of the 143 MiB that all the images take
FIELDS = {
    "default": Field("uint8", IMAGE.shape, default=0),
    "varying-default": Field("uint8", (None, None), default=IMAGE),
    "zlib": Field("uint8", IMAGE.shape, encoding="zlib"),
    "varying-zlib": Field("uint8", (None, None), encoding="zlib"),
}


def peak(work):
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.fixture(scope="module", params=FIELDS)
def root(request, tmp_path_factory):
    root, field = tmp_path_factory.mktemp("root"), FIELDS[request.param]
    if field.encoding:
        write(root, "s", {"n": np.arange(COUNT), "image": [IMAGE] * COUNT}, schema={"image": field})
    else:
        write(root, "s", {"n": np.arange(COUNT - 1)})
        write(root, "s", {"n": [COUNT - 1]}, schema={"image": field})
    return root


@pytest.mark.parametrize(
    "options",
    [{}, {"batch_size": 4}, {"shuffle": 1}, {"batch_size": 4, "shuffle": 1}, {"batch_size": 4, "world_size": 2}],
    ids=str,
)
def test_a_reader_decodes_only_a_little_ahead(root, options):
    read, most = peak(lambda: numbers(Reader(root, "s", stop=COUNT, **options)))
    assert len(read) == len(set(read)) == COUNT // options.get("world_size", 1)
    assert most < MOST


def test_a_large_field_that_joins_during_a_shuffled_pass(tmp_path):
    write(tmp_path, "s", {"n": np.arange(COUNT)})
    reader = Reader(tmp_path, "s", batch_size=4, shuffle=1, follow=False)
    first = numbers(islice(reader, 1))
    write(tmp_path, "s", {"n": [COUNT]}, schema={"image": FIELDS["default"]})
    reader._sources.all[0].source.refresh()  # as a daemon's next answer would tell it
    rest, most = peak(lambda: numbers(reader))
    assert sorted(first + rest) == list(range(COUNT)) and most < MOST


def test_an_export_and_its_files_are_read_in_small_pieces(root, tmp_path):
    options = {"format": "tfrecord", "compression": "gzip", "progress": False}
    assert peak(lambda: datasets.export(root, "s", tmp_path / "out", **options))[1] < MOST
    read, most = peak(lambda: [int(sample["n"]) for sample in tfrecord.read(tmp_path / "out")])
    assert read == list(range(COUNT)) and most < MOST
