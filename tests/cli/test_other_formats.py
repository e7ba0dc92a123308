"""A file of another format is named as that by every command, and a damaged TFRecord file as damaged."""

import bz2
import gzip
import io
import lzma
import os
import pickle
import random
import sqlite3
import struct
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest

from tests.cli.test_convert import _in_a_new_folder  # noqa: F401
from tests.datasets.judge import run
from tfstream import CorruptionError, tfrecord
from tfstream.tfrecord.io.scan import DamagedFile


def zipped(member):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(member, b"\x80\x02}")
    return file.getvalue()


def tarred():
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("0.jpg"))
    return file.getvalue()


UNSUPPORTED = {
    "a.mcap": (b"\x89MCAP0\r\n\1" + bytes(20), "an MCAP file"),
    "a.bag": (b"#ROSBAG V2.0\n" + bytes(20), "a ROS bag"),
    **{f"{n}.pkl": (pickle.dumps({"x": np.arange(3)}, n), "a pickle") for n in (0, 2, 3, 4, 5)},
    "a.pt": (zipped("a/data.pkl"), "a PyTorch file"),
    "a.safetensors": (struct.pack("<Q", 50) + b'{"x":{"dtype":"F32","shape":[1]', "a safetensors file"),
    "a.mp4": (b"\0\0\0\x20ftypisom" + bytes(20), "an MP4 video"),
    "a.json": (b'[{"x": 1}]', "JSON"),
    "a.jsonl.gz": (gzip.compress(b'{"x": 1}\n{"x": 2}\n'), "JSON Lines"),
    "a.tar": (tarred(), "WebDataset"),
    "a.tgz": (gzip.compress(tarred()), "a tar archive"),
    "a.zip": (zipped("a.txt"), "a zip archive"),
    "a.xlsx": (zipped("[Content_Types].xml"), "a spreadsheet"),
    "a.nc": (b"CDF\x01" + bytes(28), "NetCDF"),
    "a.vtk": (b"# vtk DataFile Version 3.0\n", "a VTK file"),
    "a.vtu": (b'<?xml version="1.0"?>\n<VTKFile type="UnstructuredGrid">', "a VTK file"),
    "a.mat": (b"MATLAB 5.0 MAT-file".ljust(124) + b"\0\1IM", "MATLAB"),
    "a.feather": (b"ARROW1\0\0" + bytes(20), "Arrow IPC"),
    "a.array_record": (bytes.fromhex("83af70d10d884a3f") + bytes(56), "ArrayRecord"),
    "a.orc": (bytes.fromhex("4f52430a061204080250000a260a0100"), "an ORC file"),
    "a.duckdb": (bytes.fromhex("597d4e33f2dbbe89") + b"DUCK@" + bytes(20), "a DuckDB database"),
    "a.bz2": (bz2.compress(b"x"), "bzip2"),
    "a.xz": (lzma.compress(b"x"), "an xz file"),
    "a.txt": ("some notes é\n".encode(), "plain text"),
    "lfs.tfrecord": (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
}


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_each_command_names_the_format(name):
    data, said = UNSUPPORTED[name]
    Path(name).write_bytes(data)
    lines = ("convert {} out", "inspect {}", "tail {}", "episodes {}", "index {}", "verify {}", "repair --yes {}")
    for line in (*lines, "ls {}"):
        result = run(*line.format(name).split())
        assert result.exit_code == 1 and said in result.output and "damaged" not in result.output.lower(), line
    assert os.listdir() == [name] and Path(name).read_bytes() == data
    with pytest.raises(CorruptionError, match=said):
        list(tfrecord.read(name))


def test_folders_and_a_database():
    files = {"z/.zgroup": b"{}", "bag/metadata.yaml": b"topics: []", "robot/meta/info.json": b"{}"}
    for name, data in files.items():
        Path(name).parent.mkdir(parents=True)
        Path(name).write_bytes(data)
    for path in ("a.db", "bag/0.db3"):
        database = sqlite3.connect(path)
        database.execute("create table t (x)")
        database.close()
    for name, said in {"z": "a Zarr store", "bag": "a ROS 2 bag", "a.db": "an SQLite database"}.items():
        assert said in run("inspect", name).stderr and said in run("convert", name, "out").stderr
    assert "a LeRobot dataset. Only `tfstream convert` reads it" in run("inspect", "robot").stderr


def test_inspect_points_to_convert():
    os.mkdir("arrays")
    np.save("arrays/a.npy", [1])
    np.savez("a.npz", x=[1])
    Path("a.csv").write_text("x,y\n1,2\n")
    Path("a.h5").write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(20))
    Path("a.parquet").write_bytes(b"PAR1\x15\4" + bytes(20))
    os.makedirs("parts/day=1/arm=2")
    os.link("a.parquet", "parts/day=1/arm=2/0.parquet")
    for name in ("parts", "arrays", "arrays/a.npy", "a.npz", "a.csv", "a.h5", "a.parquet"):
        result = run("inspect", name)
        assert result.exit_code == 1 and "Only `tfstream convert` reads it" in result.stderr and not result.stdout


def test_a_damaged_file_is_never_taken_for_another_format():
    chance = random.Random(0)
    # The second and third lengths begin as a pickle does, and the last as JSON.
    for size in (0, 0x0280, 0x0480, 300, 0x227B):
        with tfrecord.Writer("a.tfrecord") as writer:
            writer.write_record(b'{"x": "text"}'.ljust(size)[:size])
        whole = Path("a.tfrecord").read_bytes()
        flipped = [
            whole[:n] + bytes([whole[n] ^ chance.randrange(1, 256)]) + whole[n + 1 :] for n in list(range(12)) * 4
        ]
        for data in (*flipped, *(whole[:n] for n in range(1, 16)), bytes(12) + whole[12:], gzip.compress(whole)[:-9]):
            Path("a.tfrecord").write_bytes(data)
            with pytest.raises(DamagedFile):
                list(tfrecord.records("a.tfrecord"))
