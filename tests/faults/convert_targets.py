"""Targets of the fuzzer for the inputs of `tfstream convert`. `targets` says what each method gives.

The insides of Parquet and HDF5 files are their libraries' business. So those files are sound, and what they say is not.
"""

import contextlib
import io
import json
import math
import shutil

import click
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests import filming
from tfstream import Producer, datasets
from tfstream import open as open_stream
from tfstream.cli import main

_EPISODE = {"obs": ["f4", [4, 2]], "actions": ["i8", [3]], "rewards": ["f8", [3]], "terminations": ["?", [3]]}
_FLAT = {"obs": ["f4", [3, 2]], "terminals": ["?", [3]], "infos/name": ["S2", [3]], "scale": ["f2", []]}
_LAYOUTS = [
    (_FLAT, ["--episode-end", "terminals"]),
    ({f"episode_{n}/{key}": array for n in (0, 1) for key, array in _EPISODE.items()}, ["--episodes"]),
]


def _arrays(text):
    """The arrays that JSON describes by their dtypes and shapes."""
    described = json.loads(text)
    if any(
        math.prod(max(1, n) for n in shape) * np.dtype(dtype).itemsize > 1 << 16 for dtype, shape in described.values()
    ):
        raise ValueError("too large")
    return {key: np.ones(shape, dtype) for key, (dtype, shape) in described.items()}


class ConvertTargets:
    def __init__(self, folder):
        self._top, self._root = folder, folder / "root"

    def _convert(self, path, *options):
        """The command makes a `ClickException` of `tfstream.Error` and `OSError`, and of nothing else."""
        shutil.rmtree(self._top / "out", ignore_errors=True)
        output = self._top / "out" if "--stream" in options else self._top / "out" / "a.tfrecord"
        try:
            with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                main(["convert", str(path), str(output), *options], standalone_mode=False)
        except click.ClickException:
            return False
        return True

    def _export(self, format, **options):
        with Producer(self._root, "s", schema=filming.schema()) as producer:
            steps = filming.batch((episode, step, step == 2) for episode in (0, 1) for step in range(3))
            producer.send_batch({**steps, "action": np.ones((6, 2), "f4"), "state": np.ones((6, 2), "f4")})
        with open_stream(self._root, "s") as stream:
            stream.annotate(1, success=True)
        datasets.export(self._root, "s", self._top / "dataset", format=format, **options)
        return self._top / "dataset"

    def _of_files(self, folder, patterns, *options):
        """Each seed is one file of the folder: a name, and its content. The others stay as they are."""
        paths = {path.name.encode(): path for pattern in patterns for path in sorted(folder.glob(pattern))}
        seeds = [[name, path.read_bytes()] for name, path in paths.items()]

        def target(chunks):
            if not chunks or (path := paths.get(chunks[0])) is None:
                return False
            original = path.read_bytes()
            path.write_bytes(b"".join(chunks[1:]))
            converted = self._convert(folder, *options)
            path.write_bytes(original)
            return converted

        return seeds, target

    def csv(self):
        seeds = [
            'a,b,c,when\n1,2.5,"x, é",2020-01-01\n-2,,"y ""z""",2020-01-02\n'.encode(),
            b"\xef\xbb\xbfid;ok;v\r\n1;true;1,5\r\n2;false;2,5\r\n",
            b'episode_id,step,x\n0,0,"[1, 2]"\n0,1,"[3, 4]"\n',
        ]

        def target(chunks):
            (path := self._top / "a.csv").write_bytes(b"".join(chunks))
            return self._convert(path)

        return [[seed] for seed in seeds], target

    def parquet(self):
        """The metadata of a file and of a column, as pairs of a key and a value."""
        exported = pq.read_table(next(self._export("parquet", fields=["action", "step"]).glob("**/*.parquet")))
        features = {"step": {"_type": "ClassLabel", "names": ["a", "b", "c"]}, "action": {"_type": "Sequence"}}
        pairs = [*(exported.schema.metadata or {}).items(), *(exported.field("action").metadata or {}).items()]
        pairs += [(b"huggingface", json.dumps({"info": {"features": features}}).encode())]
        pairs += [(b"pandas", b'{"index_columns": ["step"], "columns": [{"name": "step"}]}')]

        def target(chunks):
            metadata = dict(zip(chunks[::2], chunks[1::2], strict=False))
            schema = pa.schema([field.with_metadata(metadata) for field in exported.schema], metadata)
            pq.write_table(pa.Table.from_arrays(exported.columns, schema=schema), self._top / "a.parquet")
            return self._convert(self._top / "a.parquet")

        return [list(pair) for pair in pairs], target

    def layouts(self):
        """Which arrays an HDF5 or .npz file holds."""

        def save_hdf5(path, arrays):
            with h5py.File(path, "w") as file:
                file.update(arrays)

        def target(chunks):
            converted = False
            for name, save in (("a.h5", save_hdf5), ("a.npz", lambda path, arrays: np.savez(path, **arrays))):
                try:
                    save(self._top / name, _arrays(b"".join(chunks)))
                except Exception:  # no such file can be made
                    continue
                converted |= any([self._convert(self._top / name, *options) for _, options in _LAYOUTS])  # noqa: C419
            return converted

        return [[json.dumps(layout).encode()] for layout, _ in _LAYOUTS], target

    def npy(self):
        """The bytes of .npy and .npz files, which we parse ourselves."""
        (folder := self._top / "arrays").mkdir()
        np.save(folder / "a.npy", np.ones((3, 2), "f4"))
        np.savez(folder / "b.npz", b=np.arange(3))
        np.savez_compressed(folder / "c.npz", c=np.array(["x", "y", "é"]))

        def target(chunks):
            content = b"".join(chunks)
            (path := self._top / ("a.npz" if content.startswith(b"PK") else "a.npy")).write_bytes(content)
            return self._convert(path)

        return [[path.read_bytes()] for path in sorted(folder.iterdir())], target

    def rlds(self):
        folder = self._export("rlds", fields=["action", "state"])
        return self._of_files(folder, ["**/*.json", "**/*.jsonl"], "--stream", "s")

    def lerobot(self):
        folder = self._export("lerobot", fps=30, fields=["action", "front"])
        return self._of_files(folder, ["meta/info.json", "**/*.jsonl"], "--stream", "s")

    def mp4(self):
        folder = self._export("lerobot", fps=30, fields=["action", "front"])
        return self._of_files(folder, ["**/*.mp4"], "--stream", "s")
