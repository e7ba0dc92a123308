"""A search for the trailer of an open shard, while the writer adds to it."""

import os
from types import SimpleNamespace

import tfstream
from tfstream.store.format import trailer
from tfstream.store.format.layout import StreamFolder


def test_a_trailer_past_the_size_that_was_seen_is_no_error(tmp_path, monkeypatch):
    folder = StreamFolder(tmp_path, "s")
    with tfstream.Producer(tmp_path, "s") as producer:
        producer.send({"data": bytes(1000)})
        producer.flush()
        assert trailer.find(folder, 0).commit.first == 0
        earlier = SimpleNamespace(**{**vars(os), "fstat": lambda fd: SimpleNamespace(st_size=500)})
        monkeypatch.setattr(trailer, "os", earlier)
        assert trailer.find(folder, 0) is None
