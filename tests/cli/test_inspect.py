import base64
import io
import json
import re
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

import tfstream
from tests.datasets.judge import assert_same, every_kind, run
from tests.support import wait_until
from tests.tfrecord import wire
from tfstream import Field, datasets, tfrecord
from tfstream.datasets.inspect import preview

TAGS = "html meta style title h1 h2 h3 p section div span code pre figure figcaption svg rect path img table tr td th"


class Page(HTMLParser):
    """`text` is what a reader sees, and `images` the pixels of the thumbnails."""

    def __init__(self, folder, *arguments, status=0):
        super().__init__()
        result = run("inspect", *arguments, "--html", folder / "page.html")
        assert result.exit_code == status, result.output
        self.text, self.images, self.source = "", [], (folder / "page.html").read_text()
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        assert tag in TAGS.split() and not any(name.startswith("on") or name == "href" for name, _ in attributes)
        if tag == "img":
            data = dict(attributes)["src"].removeprefix("data:image/png;base64,")
            self.images.append(np.asarray(Image.open(io.BytesIO(base64.b64decode(data, validate=True)))))

    def handle_data(self, data):
        self.text += data.strip() and data.strip() + "|"


def facts(*arguments, status=0):
    result = run("inspect", *arguments, "--json")
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)


def record_episodes(target):
    """Episodes of 2, 3 and 7 steps, with a reward of 0.5 each, and one that has not ended."""
    with tfstream.Producer(target, "s") as producer:
        for episode, length in enumerate((2, 3, 7, 99)):
            for step in range(min(length, 8)):
                marks = {"episode_id": episode, "step": step, "is_last": step == length - 1, "reward": 0.5}
                x = np.array([-3.5, np.nan if step == 1 else 0, np.inf if step == 7 else 8])
                producer.send({**marks, "x": x, "camera": np.full((9, 12, 3), (255, 128, 0), np.uint8)})


def test_a_stream_by_address_root_and_folder(daemon):
    record_episodes(daemon.ingest)
    for arguments in ((daemon.reader, "s"), (daemon.reader,), (daemon.root, "s"), (daemon.root / "s",)):
        found = facts(*arguments)
        assert (found["samples"], found["schema"]["camera"]["shape"], len(found["shards"])) == (20, [9, 12, 3], 1)
    text = run("inspect", daemon.reader, "s").stdout
    assert "'x': Field('float64', (3,))," in text and "tf.io.parse_single_example" in text
    missing = run("inspect", daemon.reader, "other")
    assert missing.exit_code == 1 and "Its streams are s" in missing.stderr
    page = Page(daemon.folder, daemon.reader, "s")
    assert sum(map(int, re.findall(r"UTC: (\d+)\|", page.text))) == 20
    assert "|return|3 episodes|1 to 3.5, mean 2|" in page.text


@pytest.mark.parametrize("format", [None, "tfds", "tfrecord", "rlds"])
def test_the_page_has_ranges_faults_episodes_and_thumbnails(tmp_path, format):
    record_episodes(tmp_path / "root")
    if format:
        datasets.export(tmp_path / "root", "s", tmp_path / "d", format=format)
    page = Page(tmp_path, tmp_path / ("d" if format else "root"))
    assert "|length|3 complete episodes|2 to 7, mean 4|" in page.text
    assert "|return|3 episodes|1 to 3.5, mean 2|" in page.text
    faults = "3 NaN, 0 infinite, of 36" if format == "rlds" else "4 NaN, 1 infinite, of 60"
    assert re.search(rf"\|-3.5 to 8, mean [0-9.]+\|{faults}\|values\|-3.5 to -3.21\d: (12|20)\|", page.text)
    assert len(page.images) == (3 if format == "rlds" else 10)
    assert_same(page.images[0], np.full((9, 12, 3), (255, 128, 0), np.uint8))


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_the_page_draws_every_kind_of_field(tmp_path):
    schema, sample = every_kind()
    schema.update(file=Field("bytes", encoding="jpeg"), time=Field("datetime64[s]"))
    extra = {"file": np.zeros((300, 20, 3), np.uint8), "time": np.datetime64(5, "s"), "nan": np.nan}
    extra.update(wide=np.array([-1.7e308, 1.7e308]), ints=np.array([-(2**63), 2**63 - 1]), tiny=np.array([0, 5e-324]))
    tfrecord.write(tmp_path / "a.tfrecord", [{**sample(n), **extra} for n in range(3)], schema=schema)
    page = Page(tmp_path, tmp_path / "a.tfrecord")
    assert "-1.7e+308 to 1.7e+308" in page.text and "3 NaN, 0 infinite, of 3" in page.text
    assert "-9,223,372,036,854,775,808 to 9,223,372,036,854,775,807" in page.text
    assert len(page.images) == 21 and page.images[-1].shape == (100, 7, 3)


def test_names_and_strings_stay_text(tmp_path):
    nasty = "</title><script>alert(1)</script><img src=x onerror='a'>\"&amp;"
    schema = {nasty: Field("int64", doc=nasty, labels=[nasty, "b"]), "\x1b[2J\u202e": Field("str")}
    samples = [dict(zip(schema, (nasty, nasty), strict=True))]
    folder = tmp_path / "<b onclick=a>"
    datasets.write(folder, {"train": samples}, schema=schema, info={"description": nasty}, format="tfrecord")
    page = Page(tmp_path, folder)
    assert page.text.count(f"|{nasty}|") == 4 and "\\x1b[2J\\u202e" in page.text
    assert not set("\x1b\u202e") & set(page.source + run("inspect", folder).stdout)


@pytest.mark.parametrize("kind", ["stream", "indexed", "compressed"])
def test_the_page_comes_from_a_bounded_sample(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(preview, "SAMPLE_BYTES", 100_000)
    monkeypatch.setattr(preview, "_READ_BYTES", 500_000)
    columns = {"t": np.arange(5000), "x": np.zeros((5000, 250), np.float32)}
    if kind == "stream":
        with tfstream.Producer(tmp_path, "data") as producer:
            producer.send_batch(columns)
    else:
        tfrecord.write(tmp_path / "data", columns, compression="gzip" if kind == "compressed" else None)
    text = Page(tmp_path, tmp_path / "data").text
    assert 50 < int(re.search(r"From a random (\d+) of", text)[1]) < 200
    highest = int(re.search(r"\|t\|int64\|[\d,]+ to ([\d,]+),", text)[1].replace(",", ""))
    assert (highest < 4500) == ("sampled near their start" in text) == (kind == "compressed")


def test_the_schema_that_is_suggested_reads_the_file(tmp_path):
    samples = [{"n": n, "x": np.ones(3, "f"), "tokens": np.arange(n), "image": np.zeros((4, 4), "u1")} for n in (1, 2)]
    schema = {"tokens": Field("int64", (None,)), "image": Field("bytes", encoding="png")}
    tfrecord.write(tmp_path / "ours.tfrecord", samples, schema=schema, compression="gzip")
    path = (tmp_path / "ours.tfrecord").rename(tmp_path / "theirs")
    text, names = run("inspect", path).stdout, {"Field": Field}
    exec(re.search(r"Suggested schema.*?\n(schema = .*?\n})", text, re.DOTALL)[1], names)
    assert names["schema"] == {**schema, "n": Field("int64"), "x": Field("float32", (3,))}
    assert tfrecord.load(path, names["schema"])["n"].tolist() == [1, 2]
    assert "GZIP" in text and len(Page(tmp_path, path).images) == 2


def test_sequences_opaque_records_and_an_empty_file(tmp_path):
    with tfrecord.Writer(tmp_path / "sequences") as writer:
        writer.write_sequence({"n": 1}, {"x": [[1.0], [2.0]]})
    assert facts(tmp_path / "sequences")["feature_lists"] == {"x": "float_list"}
    assert "|x|float_list|" in Page(tmp_path, tmp_path / "sequences").text
    assert facts(wire.save(tmp_path / "opaque", [b"\xff"]))["message"] == "opaque"
    assert "not Examples" in Page(tmp_path, tmp_path / "opaque").text
    assert "0 samples" in Page(tmp_path, wire.save(tmp_path / "empty", [])).text


def test_damage_is_reported_and_the_rest_described(tmp_path):
    path = tmp_path / "a.tfrecord"
    tfrecord.write(path, {"t": np.arange(10)})
    data = path.read_bytes()
    path.write_bytes(data[:-3])
    found = facts(path, status=1)
    assert found["samples"] == 9 and "record 9" in found["problems"][0]
    assert "0 to 8" in Page(tmp_path, path, status=1).text
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    assert re.search(r"record 9.*0 to 8", Page(tmp_path, path, status=1).text)
    datasets.write(tmp_path / "d", {"train": {"t": np.arange(10)}}, shard_samples=5)
    (tmp_path / "d" / "d-train.tfrecord-00000-of-00002").unlink()
    assert re.search(r"lacks 1 of its shards.*5 to 9", Page(tmp_path, tmp_path / "d", status=1).text)


def test_html_never_overwrites_data(tmp_path):
    files = [wire.save(tmp_path / name, [b"x"]) for name in ("a.tfrecord", "b.tfrecord")]
    assert run("inspect", "--html", *files).exit_code == 2
    assert list(tfrecord.records(files[0])) == [b"x"]


def test_it_says_when_no_shard_is_sealed_for_tensorflow(serve):
    daemon = serve()
    with tfstream.Producer(daemon.ingest, "s") as producer:
        producer.send({"x": 1})
    assert "# No shard is sealed yet" in run("inspect", daemon.reader, "s").output
    assert run("seal", daemon.ingest, "s").exit_code == 0
    wait_until(lambda: "No shard is sealed" not in run("inspect", daemon.reader, "s").output)
