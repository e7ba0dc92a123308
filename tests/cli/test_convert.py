import io
import json
import os
import shlex
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

import tfstream
from tests.datasets.judge import assert_same, every_kind, run
from tests.support import tfstream_command
from tests.tfrecord import wire
from tfstream import Field, datasets, tfrecord
from tfstream.schema import json_form
from tfstream.schema.schema import Schema

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.random((300, 50, 20)), np.arange(300, dtype=np.uint8) % 3


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def convert(line):
    result = run("convert", *shlex.split(line), "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def refused(line, status=1):
    before = sorted(os.listdir())
    result = run("convert", *shlex.split(line))
    assert result.exit_code == status and sorted(os.listdir()) == before, result.output
    return result.stderr


def picture(path, pixels, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return pixels


def noise(*shape, dtype=np.uint8):
    return np.random.default_rng(shape).integers(0, np.iinfo(dtype).max, shape, dtype)


def test_npy_files_side_by_side_to_each_kind_of_output(daemon):
    np.save("x.npy", X)
    np.save("y.npy", Y)
    assert tfstream_command("convert", "x.npy", "y.npy", "a.tfrecord").stdout == "Wrote 300 samples to a.tfrecord\n"
    for output in ("a.tfrecord.gz", "tfds", "plain --format tfrecord --shard-bytes 1MiB"):
        convert(f"x.npy y.npy {output}")
    for path in ("a.tfrecord", "a.tfrecord.gz", "tfds", "plain"):
        assert_same(tfrecord.load(path), {"x": X, "y": Y})
    assert Path("a.tfrecord.gz").read_bytes()[:2] == b"\x1f\x8b"
    for target, source in ((daemon.ingest, daemon.reader), ("root", "root")):
        assert convert(f"x.npy y.npy {target} --stream s")["splits"] == {"train": 300}
        assert_same(dict(tfstream.open(source, "s").read()), {"x": X, "y": Y})
    assert "--overwrite" in refused("y.npy a.tfrecord")
    convert("y.npy a.tfrecord --overwrite")
    assert list(tfrecord.load("a.tfrecord")) == ["y"]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_arrays_of_every_layout(save):
    table = np.array([(n, [n, -n]) for n in range(300)], [("id", "u2"), ("at", "f4", 2)])
    words = np.array(["é", "bc", ""] * 100)
    save("a.npz", f=np.asfortranarray(X), big=X[:, 0].astype(">f8"), table=table, words=words, rate=np.float32(30))
    assert convert("a.npz a.tfrecord")["notes"] == ["Skipped values with no leading axis: 1 (rate in a.npz)"]
    wanted = {"f": X, "big": X[:, 0], "table": {"id": table["id"], "at": table["at"]}, "words": words.astype(object)}
    assert_same(tfrecord.load("a.tfrecord"), wanted)


def test_files_with_the_same_keys_follow_one_another():
    os.mkdir("parts")
    for n in (10, 9):
        np.savez(f"parts/part-{n}.npz", y=[n, n])
    np.save("f.npy", np.asfortranarray(X[:4]))
    convert("parts a.tfrecord")
    assert tfrecord.load("a.tfrecord")["y"].tolist() == [9, 9, 10, 10]
    convert("f.npy f.tfrecord")
    assert_same(tfrecord.load("f.tfrecord")["f"], X[:4])
    np.savez("parts/part-11.npz", y=[0.5])
    assert "part-11.npz: y is Field('float64')" in refused("parts b.tfrecord")


def test_keys_that_name_splits():
    np.savez("digits.npz", x_train=X[:9], y_train=Y[:9], x_test=X[9:12], y_test=Y[9:12])
    assert convert("digits.npz d --fields image=x,y")["splits"] == {"train": 9, "test": 3}
    assert_same(tfrecord.load("d", split="test"), {"image": X[9:12], "y": Y[9:12]})
    assert "--split NAME" in refused("digits.npz a.tfrecord", 2)
    assert convert("digits.npz a.tfrecord --split all")["splits"] == {"train": 12}
    assert convert("digits.npz b.tfrecord --fields y=y_test")["splits"] == {"train": 3}


def test_hdf5_chosen_renamed_labelled_split_and_shuffled():
    with h5py.File("radio.h5", "w") as file:
        file.create_dataset("raw/X", data=X, chunks=(70, 7, 3), compression="lzf")
        file["Y"], file["meta/n"], file["classes"] = np.eye(3)[Y], np.arange(300), [b"a", b"b", b"c"]
        file["meta/note"] = [f"é{n}" for n in range(300)]
        file["kind"] = np.array([b"wet", b"dry"] * 150)
        rows = file.create_dataset("meta/rows", (300,), h5py.vlen_dtype(np.int16))
        rows[7] = [1, 2]
    assert "classes has 3" in refused("radio.h5 d")
    Path("names.txt").write_text("AM\nFM\nPM\n")
    options = (
        "--fields signal=/raw/X,label=Y,m=meta,kind --one-hot label --labels label=@names.txt --labels kind=dry,wet"
    )
    done = convert(f"radio.h5 d {options} --splits train=0.8,test=0.2 --shuffle 1")
    assert sum(done["splits"].values()) == 300 and 40 < done["splits"]["test"] < 80
    assert datasets.info("d").labels == {"label": ("AM", "FM", "PM"), "kind": ("dry", "wet")}
    data = tfrecord.load("d", split="all")
    order = data["m"]["n"]
    assert sorted(order) == list(range(300)) and sorted(order[:240]) != list(order[:240])
    assert_same([data["signal"], data["label"], data["kind"]], [X[order], order % 256 % 3, 1 - order % 2])
    assert data["m"]["note"].tolist() == [f"é{n}" for n in order]
    assert [row.tolist() for row in data["m"]["rows"]] == [[1, 2] if n == 7 else [] for n in order]


def test_a_wrong_sample_is_named_and_nothing_reaches_a_stream():
    hot = np.eye(3)[Y]
    hot[280] = 0.5, 0.5, 0
    np.savez("a.npz", x=X, y=hot, z=np.arange(300) // 290 * 7)
    assert "y: sample 280 is not one-hot: [0.5, 0.5, 0.0]" in refused("a.npz root --stream s --one-hot y")
    assert "z: 7 is not one of the field's 2 labels, in sample 290" in refused("a.npz d --labels z=a,b")


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("x.npy short.npy d", 1, "x has 300, short has 2"),
        ("objects.npy d", 1, "only a pickle"),
        ("cut.npy d", 1, "cut.npy is cut short"),
        ("junk.h5 d", 1, "cannot read junk.h5"),
        ("junk.npz d", 1, "cannot read junk.npz"),
        ("junk.npy d", 1, "cannot read junk.npy"),
        ("junk.csv d", 1, "junk.csv has no rows"),
        ("none.npy d", 1, "no samples"),
        ("missing.npy d", 1, "no such file"),
        ("x.npy junk.csv d", 2, "junk.csv is not a .npy"),
        ("x.npy d --fields q", 2, "no field 'q'. It has x"),
        ("x.npy d --fields a=x,a=x", 2, "given twice"),
        ("x.npy d --one-hot q", 2, "no field 'q'"),
        ("x.npy d --one-hot x --labels x=a,b", 1, "20 classes, and 2 labels"),
        ("x.npy d --resize 4x4", 2, "for a folder of images"),
        ("x.npy d --split test", 2, "no split 'test'"),
        ("x.npy a.tfrecord --splits a=1", 2, "a file, which takes no --splits"),
        ("x.npy short.npy", 2, "short.npy"),
        ("x.npy ipc://nowhere", 2, "--stream"),
    ],
)
def test_bad_input_is_named(line, status, message):
    for name, array in (("x", X), ("short", Y[:2]), ("none", Y[:0]), ("objects", np.array([{}, None]))):
        np.save(name, array)
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-1])
    for suffix in ("h5", "npz", "npy", "csv"):
        Path(f"junk.{suffix}").write_text("this is only some text")
    assert message in refused(line, status)


def test_images_of_mixed_sizes_and_modes_among_stray_files():
    rgb, grey = picture("pets/cat/a.PNG", noise(5, 7, 3)), picture("pets/cat/deep/b.bmp", noise(9, 7))
    rgba = picture("pets/dog/c.png", noise(4, 7, 4))
    picture("pets/dog/d.JPG", np.full((8, 7, 3), 90, np.uint8))
    picture("pets/cover.png", noise(2, 2))
    for stray in ("README", "cat/._a.PNG", "dog/Thumbs.db"):
        Path("pets", stray).write_text("stray")
    os.symlink("..", "pets/dog/loop")
    assert convert("pets d")["skipped"] == 4
    described, data = datasets.info("d"), tfrecord.load("d")
    assert described.schema["image"] == Field("uint8", (None, 7, 3), encoding="png")
    assert (described.labels, described.supervised_keys) == ({"label": ("cat", "dog")}, ("image", "label"))
    assert_same(list(data["image"]), [rgb, np.dstack([grey] * 3), rgba[..., :3], np.full((8, 7, 3), 90, np.uint8)])
    assert (data["label"].tolist(), data["file"][1]) == ([0, 0, 1, 1], "cat/deep/b.bmp")
    convert("pets rgba.tfrecord --channels 4")
    assert_same(tfrecord.load("rgba.tfrecord")["image"][2], rgba)
    convert("pets root --stream s --resize 6x3 --channels 1 --encoding raw")
    assert_same(tfstream.open("root", "s").read()["image"][3], np.full((6, 3, 1), 90, np.uint8))


def test_jpeg_files_are_kept_as_they_are_through_every_conversion():
    names = ("cat.1", "dog.2", "dog.10")
    for name in names:
        picture(f"photos/{name}.jpeg", noise(16, 8 + len(name), 3))
    files = [Path(f"photos/{name}.jpeg").read_bytes() for name in names]
    convert("photos d --label-pattern '^([a-z]+)\\.'")
    os.remove("d/tfstream.schema.json")
    convert("d a.tfrecord --labels label=dog,cat")
    convert("a.tfrecord root --stream s")
    stored = tfrecord.load("root/s", {"image": Field("bytes"), "label": Field("int64")})
    assert (stored["image"].tolist(), stored["label"].tolist()) == (files, [1, 0, 0])
    assert "no label in the name of dog.2.jpeg" in refused("photos e --label-pattern cat")
    convert("photos bare.tfrecord")
    assert list(tfrecord.load("bare.tfrecord")) == ["image", "file"]


def test_split_folders_depth_images_and_turned_photos():
    depth = picture("depth/train/10/a.png", noise(4, 6, dtype=np.uint16))
    picture("depth/test/9/b.tif", noise(4, 6, dtype=np.uint16))
    assert convert("depth d")["splits"] == {"test": 1, "train": 1}
    assert datasets.info("d").labels == {"label": ("9", "10")}
    assert_same(tfrecord.load("d", split="train")["image"][0], depth[..., None])
    convert("depth rgb --channels 3")
    assert_same(tfrecord.load("rgb", split="train")["image"][0, ..., 1], (depth >> 8).astype(np.uint8))
    exif = Image.Exif()
    exif[0x0112] = 6
    lying = picture("turned/a.png", noise(4, 6, 3), exif=exif)
    convert("turned t.tfrecord")
    assert_same(tfrecord.load("t.tfrecord")["image"][0], np.rot90(lying, -1))


def test_an_unreadable_image_is_named_or_skipped():
    picture("pets/cat/good.jpg", noise(64, 64, 3))
    Path("pets/cat/cut.jpg").write_bytes(Path("pets/cat/good.jpg").read_bytes()[:1500])
    assert "cut.jpg: image file is truncated" in refused("pets d")
    Path("pets/cat/empty\a.png").touch()
    assert "empty\\x07.png: not an image" in refused("pets d")
    done = convert("pets d --skip-unreadable")
    assert (done["splits"], done["skipped"]) == ({"train": 1}, 2)


def test_every_kind_of_field_survives_a_file_a_dataset_and_a_stream():
    schema, sample = every_kind()
    samples = [sample(n) for n in range(4)]
    tfrecord.write("a.tfrecord", samples, schema=schema, compression="zlib")
    convert("""a.tfrecord d --info '{"description": "All", "rig": 2}'""")
    convert("d again --shard-samples 1")
    assert (datasets.info("again").description, datasets.info("again").extended) == ("All", {"rig": 2})
    convert("again root --stream s")
    assert_same(list(tfrecord.read("root/s")), samples)


def test_features_that_only_late_records_have_are_kept():
    def foreign(name, samples):
        tfrecord.write(f"{name}.tfrecord", samples)
        os.remove(f"{name}.schema.json")

    file = io.BytesIO()
    Image.new("L", (2, 2)).save(file, "png")
    foreign("a", [{"n": n, "v": [1, 2], "image": file.getvalue(), "gone": b"x"} for n in range(1500)])
    foreign("b", [{"n": -1, "v": [3], "image": b"text", "late": 5}])
    convert("a.tfrecord b.tfrecord d")
    first, *_, last = tfrecord.read("d")
    assert (first["n"], first["v"].tolist(), first["late"].tolist(), first["gone"].tolist()) == (0, [1, 2], [], [b"x"])
    assert (last["image"], last["v"].tolist(), last["late"].tolist(), last["gone"].tolist()) == (b"text", [3], [5], [])
    foreign("c", [{"n": b"one"}])
    assert "n: some records hold int64, and others bytes" in refused("a.tfrecord c.tfrecord e")


def test_records_that_are_not_examples_are_copied():
    with tfrecord.Writer("a.tfrecord") as writer:
        for n in range(5):
            writer.write_sequence({"n": n}, {"x": [[1.0], [2.0]]})
    wire.save(Path("b.tfrecord"), [b"\xff opaque", b""])
    for name in ("a", "b"):
        convert(f"{name}.tfrecord {name} --format tfrecord --compression gzip --shard-samples 2")
        convert(f"{name} {name}2.tfrecord")
        assert list(tfrecord.records(f"{name}2.tfrecord")) == list(tfrecord.records(f"{name}.tfrecord"))
        assert "not Examples" in refused(f"{name}.tfrecord d")


def test_paths_as_people_type_them(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    np.save("y.npy", Y)
    Path("my names").write_text("a\nb\nc\n")
    Path("info.json").write_text('{"description": "mine"}')
    convert("y.npy d --labels 'y=@~/my names' --info=~/info.json")
    assert (datasets.info("d").labels, datasets.info("d").description) == ({"y": ("a", "b", "c")}, "mine")
    for name in ("new/folder/a.tfrecord", "a.tfr", "train.record"):
        assert convert(f"y.npy {name}")["kind"] == "file"
    beside = " ".join(map(str, Path("new/folder").iterdir()))
    assert convert(f"{beside} again.tfrecord")["splits"] == {"train": 300}


def test_common_slips_get_their_cure():
    np.save("y.npy", Y)
    picture("cat.png", noise(2, 2))
    assert "Give the folder" in refused("cat.png a.tfrecord", 2)
    assert "--shuffle SEED" in refused("y.npy d --seed 3", 2)


def test_a_member_with_no_name_is_skipped():
    np.savez("a.npz", lost=Y, y=Y)
    Path("a.npz").write_bytes(Path("a.npz").read_bytes().replace(b"lost.npy", b"\0ost.npy"))
    assert convert("a.npz a.tfrecord")["skipped"] == 1 and tfrecord.load("a.tfrecord")["y"].tolist() == Y.tolist()


def test_an_export_with_damaged_metadata_is_still_a_table():
    import pyarrow as pa
    import pyarrow.parquet as pq

    schema = json.loads(json_form.dumps(Schema.of({"y": Field("uint8")})))
    own = json.dumps({"schema": schema, "split": "train", "added": [[]]})
    pq.write_table(pa.table({"y": Y}, metadata={"tfstream": own}), "a.parquet")
    convert("a.parquet a.tfrecord")
    assert tfrecord.load("a.tfrecord")["y"].tolist() == Y.tolist()
