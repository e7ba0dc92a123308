"""Every version must open the files that version 2 of the format left.

`python -m tests.store.test_golden_video FOLDER` wrote them. Never write them again, or change what `frame` returns.
"""

import shutil
import sys
from pathlib import Path

import numpy as np

import tfstream
from tests import filming
from tfstream import Field, Producer
from tfstream.store.format import journal

GOLDEN = Path(__file__).parent / "golden/2/root"
STEPS = [(episode, step, step == 5) for step in range(6) for episode in (1, 2)]
ODD = (15, 21)
GAINED = {
    "grey": Field("uint8", ODD, encoding="h264", default=9),
    "depth": Field("uint16", (2, 3), encoding="shuffle", default=0),
}
DEPTH = 9999 * np.arange(6, dtype=np.uint16).reshape(2, 3)


def write(root):
    with Producer(root, "s", schema=filming.schema(4), shard_bytes=4000) as producer:
        producer.send_batch(filming.batch(STEPS))
    with Producer(root, "s", schema=GAINED) as producer:
        for step in range(2):
            producer.send({**filming.sample(3, step), "grey": filming.frame(3, step, shape=ODD), "depth": DEPTH})
    (root / "s/lock").unlink()


def test_frames_come_back_in_order_and_at_random(tmp_path):
    with tfstream.open(shutil.copytree(GOLDEN, tmp_path / "root"), "s") as stream:
        assert stream.schema.items() >= {**filming.schema(4), **GAINED}.items()
        batch, taken = stream.read(), stream.take([13, 7, 10])
    assert batch["step"].tolist() == [step for _, step, _ in STEPS] + [0, 1]
    filming.assert_right(batch)
    assert (batch["grey"][:12] == 9).all() and filming.is_close(batch["grey"][13], filming.frame(3, 1, shape=ODD))
    assert not batch["depth"][:12].any() and (batch["depth"][12:] == DEPTH).all()
    assert all(np.array_equal(taken[key], batch[key][[13, 7, 10]]) for key in batch)


def test_only_a_journal_with_a_newer_encoding_has_version_2(tmp_path):
    for schema in (None, GAINED):
        with Producer(tmp_path, "s", schema=schema) as producer:
            producer.send({"episode_id": 0, "step": 0})
    paths = sorted(tmp_path.glob("s/*.journal"))
    assert [journal.Journal("", path.read_bytes()).header.version for path in paths] == [1, 2, 2]


if __name__ == "__main__":
    write(Path(sys.argv[1]).resolve())
