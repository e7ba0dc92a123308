"""Feeds damaged input to each of our parsers. Nothing but `tfstream.Error` may come out.

The long form lets atheris steer by coverage. The quick form gives the same targets seeded mutations of their valid
inputs. Most inputs are lists of chunks that get sound framing, or no mutation would get past the CRCs.
"""

import contextlib
import importlib
import io
import itertools
import logging
import os
import random
import re
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

from tests.faults.processes import CONTEXT, fork

# For each class of targets: its module, and how many mutations each target gets in the quick form.
_CLASSES = {
    "Targets": ("targets", 150),
    "FeatureTargets": ("feature_targets", 20),
    "ConvertTargets": ("convert_targets", 5),
}
_SECONDS = 15  # for each target
_TOKEN = re.compile(rb'"[^"]*"|\[[^][]*\]|\{[^{}]*\}|[\w.-]+')
_VALUES = b'null true 0 -1 1 7 0.5 1e999 NaN 99999999999999999999 "" "a" "\\ud800" [] [[]] [0] {} {"a":1}'.split()


def _join(chunks):
    return b"".join(len(chunk).to_bytes(2, "little") + chunk for chunk in chunks)


def _split(data):
    chunks = []
    while data and len(chunks) < 16:
        end = 2 + int.from_bytes(data[:2], "little")
        chunks.append(data[2:end])
        data = data[end:]
    return chunks


def _mutated(rng, chunks):
    """Changes some bytes, or one whole value of a text, so that JSON stays JSON."""
    chunks = [bytearray(chunk) for chunk in chunks]
    chunk = rng.choices(chunks, [len(chunk) + 1 for chunk in chunks])[0]
    if rng.random() < 0.7 and b"\0" not in chunk and (found := _TOKEN.search(bytes(chunk), rng.randint(0, len(chunk)))):
        tokens = [token for token in _TOKEN.finditer(bytes(chunk)) if chunk[token.end() : token.end() + 1] != b":"]
        token = found if rng.random() < 0.3 or not tokens else rng.choice(tokens)
        chunk[token.start() : token.end()] = rng.choice(_VALUES)
        return [bytes(chunk) for chunk in chunks]
    for _ in range(rng.randint(1, 3)):
        chunk = rng.choice(chunks)
        start = rng.randrange(len(chunk) + 1)
        new = rng.choice((rng.randbytes(1), rng.randbytes(1), b"", b"\0", b"\xff" * 9 + b"\1", b"9" * 19, b"-1"))
        chunk[start : start + rng.choice((0, 1, 1, len(new), 9))] = new
    return [bytes(chunk) for chunk in chunks]


def _with_atheris(folder, kind, name, runs):
    import atheris

    with atheris.instrument_imports(include=["tfstream"]):
        seeds, target = _prepared(folder, kind, name)
    (folder / "corpus").mkdir()
    for number, chunks in enumerate(seeds):
        (folder / "corpus" / str(number)).write_bytes(_join(chunks))

    def one(data):
        runs.value += 1
        try:
            target(_split(data))
        except Exception:
            print(f"the input: {_split(data)!r:.3000}", flush=True)
            raise

    def mutate(data, most, seed):
        if seed % 2 and (chunks := _split(data)):
            return _join(_mutated(random.Random(seed), chunks))[:most]
        return atheris.Mutate(data, most)

    options = [f"-max_total_time={_SECONDS}", "-timeout=120", "-max_len=16384", f"-artifact_prefix={folder}/"]
    atheris.Setup([sys.argv[0], *options, str(folder / "corpus")], atheris.instrument_func(one), custom_mutator=mutate)
    atheris.Fuzz()


def _prepared(folder, kind, name):
    folder.mkdir()
    seeds, target = getattr(kind(folder), name)()
    for chunks in seeds:
        assert target(chunks), f"a valid input of {name} was refused: {chunks!r:.300}"
    return seeds, target


def _targets():
    for class_name, (module, mutations) in _CLASSES.items():
        kind = getattr(importlib.import_module(f"tests.faults.{module}"), class_name)
        yield from ((kind, name, mutations) for name in vars(kind) if not name.startswith("_"))


def _quick(folder):
    counts = {}
    for kind, name, mutations in _targets():
        rng, (seeds, target) = random.Random(0), _prepared(folder / name, kind, name)
        for chunks in itertools.islice(itertools.cycle(seeds), mutations):
            target(_mutated(rng, chunks))
        counts[name] = mutations
    return counts


def _long(folder):
    import atheris

    # Once, since it takes seconds. It names each module that it meets.
    with contextlib.redirect_stderr(io.StringIO()), atheris.instrument_imports(include=["tfstream"]):
        targets = list(_targets())
        importlib.import_module("tfstream.cli.data.convert")
    counts, failed = {}, []
    for kind, name, _ in targets:
        runs, log = CONTEXT.RawValue("q"), folder / f"{name}.log"
        process = fork(_with_atheris, folder / name, kind, name, runs, log=log)
        process.join()
        counts[name] = runs.value
        if process.exitcode:
            failed.append(name)
            print(f"{name}:", re.sub(r"(?m)^(INFO|#\d).*\n", "", log.read_text(errors="replace"))[-7000:], flush=True)
    assert not failed, failed
    return counts


def fuzz(folder, long):
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    # Many targets write files at each run, which on a busy disk takes most of their time.
    memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else folder
    with mock.patch("os.fsync", lambda fd: None), tempfile.TemporaryDirectory(dir=memory) as scratch:
        return (_long if long else _quick)(Path(scratch))
