"""`tfstream convert` keeps what its input holds, or says by name what it left out or changed."""

import io
import os
import struct
import zipfile
import zlib
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

from tests.cli.test_convert import convert, noise, picture, refused
from tests.datasets.judge import assert_same
from tfstream import CorruptionError, Field, Producer, datasets, tfrecord

X = np.arange(12.0).reshape(4, 3)
CLASSES = np.array([[0, 1], [2, 255]], np.uint8)


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def converted(line):
    """The columns of the result, and the notes as one text."""
    notes = convert(f"{line} out.tfrecord --overwrite")["notes"]
    return tfrecord.load("out.tfrecord"), "\n".join(notes)


def mask(classes=CLASSES):
    image = Image.fromarray(classes)
    image.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0, *[9, 9, 9] * 252, 224, 224, 192])
    return image


def test_hdf5_links_are_followed():
    os.mkdir("in")
    with h5py.File("in/far.h5", "w") as file:
        file["group/y"] = -X
    with h5py.File("in/a.h5", "w") as file:
        file["raw/x"] = X
        file["hard"] = file["raw/x"]
        file["soft"] = h5py.SoftLink("/raw")
        file["far"] = h5py.ExternalLink("far.h5", "/group")
    data, notes = converted("in/a.h5")
    assert_same(data, {"far": {"y": -X}, "hard": X, "raw": {"x": X}, "soft": {"x": X}})
    assert not notes


def test_hdf5_links_that_lead_nowhere_and_attributes_are_named():
    with h5py.File("a.h5", "w") as file:
        file["raw/x"] = X
        file["raw/x"].attrs["scale_factor"] = 0.1
        file.attrs["fps"] = 30
        file["raw/up"] = file["/"]
        file["raw/out_and_back"] = h5py.ExternalLink("a.h5", "/raw")
        file["gone"] = h5py.SoftLink("/nothing")
        file["itself"] = h5py.SoftLink("/itself")
        file["far"] = h5py.ExternalLink("missing.h5", "/y")
    data, notes = converted("a.h5")
    assert_same(data, {"raw": {"x": X}})
    for name in ("scale_factor of raw/x", "fps of /", "raw/up", "raw/out_and_back", "gone", "itself", "missing.h5:/y"):
        assert name in notes
    assert "missing.h5:/y" in refused("a.h5 d --fields far", 2)


def test_a_virtual_dataset_needs_its_sources():
    os.mkdir("in")
    layout = h5py.VirtualLayout((8, 3), X.dtype)
    for n in range(2):
        with h5py.File(f"in/{n}.h5", "w") as file:
            file["x"] = X + n
        layout[4 * n : 4 * n + 4] = h5py.VirtualSource(f"{n}.h5", "x", X.shape)
    with h5py.File("in/all.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    assert_same(converted("in/all.h5")[0], {"x": np.concatenate([X, X + 1])})
    h5py.File("in/1.h5", "w").close()
    assert "its source x is not in" in refused("in/all.h5 d")
    os.remove("in/1.h5")
    assert "its source 1.h5 is missing" in refused("in/all.h5 d")


def test_hdf5_types():
    row = np.dtype([("name", h5py.string_dtype()), ("at", ">f4", 2), ("tag", "S3")])
    with h5py.File("a.h5", "w") as file:
        file["table"] = np.array([("é", [1, 2], b"ab"), ("", [3, 4], b"c")], row)
        file["phase"] = np.array([5, 0], h5py.enum_dtype({"wet": 0, "dry": 5}, "u1"))
        file["ok"] = [True, False]
        file["wave"] = [1j, 2]
    data, notes = converted("a.h5")
    assert (data["table"]["name"].tolist(), data["table"]["tag"].tolist()) == (["é", ""], [b"ab", b"c"])
    assert (data["table"]["at"].tolist(), data["wave"].tolist()) == ([[1, 2], [3, 4]], [1j, 2])
    assert (data["phase"].tolist(), data["ok"].dtype) == ([5, 0], bool)
    assert "names of enum values, whose numbers are kept: 1 (phase in a.h5)" in notes
    with h5py.File("a.h5", "a") as file:
        file["pointers"] = np.array([file["ok"].ref] * 2, h5py.ref_dtype)
    assert "pointers in a.h5: it holds references" in refused("a.h5 d")


def test_numbered_groups_and_files_come_in_natural_order():
    os.mkdir("in")
    for n, suffix in ((1, "hdf5"), (2, "H5"), (10, "hdf5")):
        with h5py.File(f"in/run_{n}.{suffix}", "w") as file:
            for camera in (10, 2):
                file[f"camera_{camera}/x"] = [n]
        np.savez(f"part_{n}.npz", x=[n])
    data, _ = converted("in")
    assert (list(data), data["camera_2"]["x"].tolist()) == (["camera_2", "camera_10"], [1, 2, 10])
    for as_a_shell_sorts in ("part_1.npz part_10.npz part_2.npz", "part_10.npz part_1.npz part_2.npz"):
        data, notes = converted(as_a_shell_sorts)
        assert data["x"].tolist() == [1, 2, 10] and "in the order of their numbers" in notes
    assert converted("part_2.npz part_10.npz part_1.npz")[0]["x"].tolist() == [2, 10, 1]


def test_what_a_folder_holds_besides_is_named():
    os.makedirs("in/more")
    np.savez("in/a.npz", x=X)
    Path("in/b.mat").touch()
    assert "other files and folders: 2 (in/b.mat, in/more)" in converted("in")[1]
    os.symlink("nowhere", "in/c.npz")
    assert "in/c.npz" in refused("in d")
    os.mkdir("records")
    tfrecord.write("records/a.tfrecord", {"x": X})
    tfrecord.write("records/_b.tfrecord", {"x": X})
    notes = converted("records")[1]
    assert "records/_b.tfrecord" in notes and "records/a." not in notes


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_odd_numpy_files():
    np.save("t.npy", np.array([(1.5,)], [("θ", "f4")]))
    assert converted("t.npy")[0]["t"]["θ"].tolist() == [1.5]
    np.savez("a.npz", x=X)
    with zipfile.ZipFile("a.npz", "a") as archive:
        archive.writestr("units.json", "{}")
    assert "units.json in a.npz" in converted("a.npz")[1]
    with open("x.npy", "wb") as file:
        np.save(file, X)
        file.write(bytes(24))
    assert "24 in x.npy" in converted("x.npy")[1]
    with open("x.npy", "wb") as file:
        np.save(file, X)
        np.save(file, X)
    assert "x.npy holds several arrays" in refused("x.npy d")


def test_a_dataset_with_fewer_records_than_it_lists_is_refused():
    datasets.write("in", {"train": {"x": X}})
    (shard,) = Path("in").glob("*.tfrecord-*")
    os.truncate(shard, shard.stat().st_size // 2)
    assert "has 2 records, and dataset_info.json lists 4" in refused("in d")
    os.truncate(shard, 0)
    with pytest.raises(CorruptionError, match="this shard is empty"):
        tfrecord.load("in")


def test_features_that_a_stale_schema_lacks_are_named():
    tfrecord.write("old.tfrecord", {"x": X})
    tfrecord.write("new.tfrecord", {"x": X, "y": X})
    os.replace("new.tfrecord", "old.tfrecord")
    assert "the schema does not name: 1 (y)" in converted("old.tfrecord")[1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_labels_as_editors_save_it(encoding):
    np.save("y.npy", [0, 1])
    Path("names").write_bytes("café \r\nbig dog\r\n\r\n".encode(encoding))
    convert("y.npy d --labels y=@names")
    assert datasets.info("d").labels == {"y": ("café", "big dog")}
    Path("names").write_bytes("cat\n\ndog\n".encode(encoding))
    assert "line 2 of names is empty" in refused("y.npy e --labels y=@names", 2)


@pytest.mark.parametrize("options", [{}, {"transparency": 0}])
def test_a_palette_png_read_with_one_channel_gives_its_classes(options):
    file = io.BytesIO()
    mask().save(file, "png", **options)
    tfrecord.write("theirs.tfrecord", [{"mask": file.getvalue()}])
    schema = {"mask": Field("uint8", (2, 2), encoding="png")}
    assert_same(tfrecord.load("theirs.tfrecord", schema)["mask"][0], CLASSES)
    colours = tfrecord.load("theirs.tfrecord", {"mask": Field("uint8", (2, 2, 3), encoding="png")})["mask"]
    assert colours[0, 0, 1].tolist() == [128, 0, 0]
    tfrecord.write("ours.tfrecord", [{"mask": file.getvalue()}], schema=schema)
    stored = Image.open(io.BytesIO(tfrecord.load("ours.tfrecord", {"mask": Field("bytes")})["mask"][0]))
    assert (stored.mode, np.asarray(stored).tolist()) == ("L", CLASSES.tolist())


def test_palette_masks_are_converted_to_their_classes():
    for suffix in ("png", "bmp", "tif"):
        picture(f"masks/a.{suffix}", mask())
    picture("masks/b.png", CLASSES)
    assert_same(converted("masks --channels 1")[0]["image"][..., 0], np.stack([CLASSES] * 4))
    doubled = CLASSES.repeat(2, 0).repeat(2, 1)
    assert_same(converted("masks --channels 1 --resize 4")[0]["image"][..., 0], np.stack([doubled] * 4))
    assert "--channels 1 keeps a mask's classes" in converted("masks")[1]
    assert "--encoding png" in refused("masks d --channels 1 --encoding jpeg", 2)


def test_a_palette_of_greys_or_among_photos_gives_brightness():
    grey = Image.fromarray(np.array([[0, 1]], np.uint8))
    grey.putpalette([200, 200, 200, 30, 30, 30])
    picture("grey/a.png", grey)
    assert converted("grey --channels 1")[0]["image"].ravel().tolist() == [200, 30]
    picture("photos/a.png", mask())
    picture("photos/b.jpg", noise(2, 2, 3))
    assert_same(converted("photos --channels 1")[0]["image"][0, ..., 0], np.asarray(mask().convert("L")))


def test_frames_and_classes_come_in_natural_order():
    for n in range(12):
        picture(f"clip/frame_{n}.png", np.full((1, 1), n, np.uint8))
        picture(f"classes/Train/class_{n}/a.png", np.full((1, 1), n, np.uint8))
    assert converted("clip")[0]["image"].ravel().tolist() == list(range(12))
    data, _ = converted("classes")
    assert data["label"].tolist() == data["image"].ravel().tolist() == list(range(12))


def test_no_bits_are_lost_unasked():
    for n in range(3):
        picture(f"depth/{n}.png", np.full((2, 2), 1815, np.uint16))
    picture("depth/preview.png", noise(2, 2))
    assert "preview.png: 8 bits, among images of 16 bits" in refused("depth d")
    assert "preview.png" in refused("depth d --channels 1")
    assert "16 bits that were scaled to 8: 3" in converted("depth --channels 3")[1]

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0))
    png = b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(b"\0" + b"\7\27" * 3)) + chunk(b"IEND", b"")
    for name, content in (("flow.png", png), ("flow.ppm", b"P6 1 1 65535\n" + b"\7\27" * 3)):
        os.mkdir(name[-3:])
        Path(name[-3:], name).write_bytes(content)
        assert f"{name}: 16 bits can be kept only for images of one channel" in refused(f"{name[-3:]} d")


def test_a_12_bit_pgm_keeps_its_numbers():
    values = np.arange(4096, dtype=">u2")
    os.mkdir("in")
    Path("in/a.pgm").write_bytes(b"P5 64 64 4095\n" + values.tobytes())
    assert converted("in")[0]["image"].ravel().tolist() == values.tolist()


def test_each_image_that_is_changed_is_named():
    exif = Image.Exif()
    exif[0x0112] = 3
    pages = [Image.fromarray(noise(2, 2, 3)), Image.new("RGB", (2, 2))]
    picture("in/plain.png", noise(2, 2, 3))
    picture("in/stack.tif", pages[0], save_all=True, append_images=pages[1:])
    picture("in/film.gif", pages[0], save_all=True, append_images=pages[1:])
    picture("in/glass.png", noise(2, 2, 4))
    picture("in/print.jpg", Image.new("CMYK", (2, 2)))
    picture("in/over.png", noise(2, 2, 3), exif=exif)
    picture("in/ink.pbm", np.eye(2, dtype=bool))
    Path("in/four.pgm").write_bytes(b"P5 2 2 3\n\0\1\2\3")
    data, notes = converted("in")
    assert "only the first was kept: 2 (film.gif, stack.tif)" in notes
    assert "lost their transparency: 1 (glass.png)" in notes
    assert "another colour space: 1 (print.jpg)" in notes
    assert "as their EXIF data asks: 1 (over.png)" in notes
    assert "scaled up to 8 bits: 1 (four.pgm)" in notes
    assert len(data["file"]) == 8 and "plain.png" not in notes


def test_images_with_no_class_are_named():
    for name in ("train/cat/a.png", "train/stray.png"):
        picture(f"in/{name}", noise(2, 2))
    assert "whose label is -1: 1 (train/stray.png)" in converted("in")[1]


@pytest.mark.parametrize("suffix", ["tif", "webp", "png"])
def test_a_turned_image_is_turned_once(suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    lying = picture(f"in/a.{suffix}", noise(4, 6, 3), exif=exif, lossless=True)
    assert_same(converted("in")[0]["image"][0], np.rot90(lying, -1))


@pytest.mark.parametrize(("dtype", "suffix"), [("uint8", "png"), ("uint8", "bmp"), ("uint16", "png"), ("f4", "tif")])
def test_resizing_invents_no_class_and_no_depth(dtype, suffix):
    edge = np.zeros((24, 32), dtype)
    edge[:, 15:] = 70
    picture(f"in/a.{suffix}", edge)
    data, notes = converted("in --resize 12x11")
    assert np.unique(data["image"]).tolist() == [0, 70]
    assert "resized by nearest" in notes and "resized by bilinear" not in notes
    data, notes = converted("in --resize 12x11 --resample bilinear")
    assert len(np.unique(data["image"])) > 2 and "resized by bilinear" in notes


def test_the_report_says_how_each_kind_of_image_was_resized():
    picture("in/mask.png", mask())
    picture("in/photo.png", np.asarray(mask().convert("RGB")))
    picture("in/ready.png", noise(5, 5, 3))
    data, notes = converted("in --resize 5")
    assert [len(np.unique(image.reshape(-1, 3), axis=0)) > 4 for image in data["image"][:2]] == [False, True]
    assert "for photos): 1 (mask.png)" in notes and "for masks): 1 (photo.png)" in notes
    data, _ = converted("in --resize 5 --resample nearest")
    assert_same(data["image"][0], data["image"][1])
    assert "--resize" in refused("in d --resample nearest", 2)


@pytest.mark.parametrize("inside", ["", "train/"])
def test_a_class_with_no_images_keeps_its_label(inside):
    for name in ("a", "d"):
        picture(f"in/{inside}{name}/0.png", CLASSES)
    for name in ("b/.gitkeep", "c/broken.png", "annotations/a.xml"):
        Path(f"in/{inside}{name}").parent.mkdir()
        Path(f"in/{inside}{name}").write_text("text")
    notes = "\n".join(convert("in out --skip-unreadable")["notes"])
    assert datasets.info("out").labels == {"label": ("a", "b", "c", "d")}
    assert tfrecord.load("out")["label"].tolist() == [0, 3]
    assert "keep their labels: 2 (b, c)" in notes and f"nor splits: 1 ({inside}annotations)" in notes


def test_images_that_are_stored_decoded_are_named():
    schema = {"frame": Field("uint8", (4, 4, 3), encoding="jpeg")}
    with Producer("root", "s", schema=schema) as producer:
        producer.send({"frame": noise(4, 4, 3), "episode_id": 0, "step": 0, "is_last": True})
    datasets.export("root", "s", "episodes", format="rlds")
    notes = converted("episodes --fields steps")[1]
    assert "stored decoded" in notes and "steps/frame" in notes and "gzip" in notes
    assert "stored decoded" not in converted("episodes --fields steps/step")[1]
