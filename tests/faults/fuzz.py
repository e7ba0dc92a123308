"""Feeds damaged input to each of our parsers. Nothing but `tfstream.Error` may come out.

The long form lets atheris steer by coverage. The quick form gives the same targets seeded mutations of their valid
inputs. Most inputs are lists of chunks that get sound framing, or no mutation would get past the CRCs.
"""

import itertools
import logging
import random
import re
import sys
from unittest import mock

from tests.faults.processes import CONTEXT, fork

TARGETS = ("request", "reply", "journal", "records", "index", "schema", "video")
_SECONDS = 40  # for each target


def _join(chunks):
    return b"".join(len(chunk).to_bytes(2, "little") + chunk for chunk in chunks)


def _split(data):
    chunks = []
    while data and len(chunks) < 16:
        end = 2 + int.from_bytes(data[:2], "little")
        chunks.append(data[2:end])
        data = data[end:]
    return chunks


def _with_atheris(folder, name, runs):
    import atheris

    with atheris.instrument_imports(include=["tfstream"]):
        from tests.faults.targets import Targets

        targets = Targets(folder)
    seeds, target = getattr(targets, name)()
    (folder / "corpus").mkdir()
    for number, chunks in enumerate(seeds):
        (folder / "corpus" / str(number)).write_bytes(_join(chunks))

    def one(data):
        runs.value += 1
        target(_split(data))

    options = [f"-max_total_time={_SECONDS}", "-timeout=60", "-max_len=8192", f"-artifact_prefix={folder}/"]
    atheris.Setup([sys.argv[0], *options, str(folder / "corpus")], atheris.instrument_func(one))
    atheris.Fuzz()


def _mutated(rng, chunks):
    chunks = [bytearray(chunk) for chunk in chunks]
    for _ in range(rng.randint(1, 3)):
        chunk = rng.choice(chunks)
        start = rng.randrange(len(chunk) + 1)
        new = rng.choice((rng.randbytes(1), rng.randbytes(1), b"", b"\0", b"\xff" * 9 + b"\1", b"9" * 19, b"-1"))
        chunk[start : start + rng.choice((0, 1, 1, len(new), 9))] = new
    return [bytes(chunk) for chunk in chunks]


def _with_seeds(folder, name, runs):
    from tests.faults.targets import Targets

    rng, (seeds, target) = random.Random(0), getattr(Targets(folder), name)()
    for chunks in seeds:
        assert target(chunks), f"a valid input of {name} was refused"
    for chunks in itertools.islice(itertools.cycle(seeds), 400):
        runs.value += 1
        target(_mutated(rng, chunks))


def fuzz(folder, long):
    logging.disable(logging.CRITICAL)
    counts, failed = {}, []
    for name in TARGETS:
        (folder / name).mkdir()
        runs, log = CONTEXT.RawValue("q"), folder / f"{name}.log"
        with mock.patch("os.fsync", lambda fd: None):
            process = fork(_with_atheris if long else _with_seeds, folder / name, name, runs, log=log)
        process.join()
        counts[name] = runs.value
        if process.exitcode:
            failed.append(name)
            print(re.sub(r"(?m)^(INFO|#\d).*\n", "", log.read_text(errors="replace"))[-4000:])
    assert not failed, failed
    return counts
