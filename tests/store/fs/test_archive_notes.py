"""A root's notes about its archive."""

import pytest

from tfstream.store.format.layout import StreamFolder
from tfstream.store.fs import archive_notes
from tfstream.store.fs.archive_notes import Progress, Store
from tfstream.store.fs.disk import Disk

URL, IDENTITY = "file:///archive", bytes(range(16))


@pytest.mark.parametrize("change", [(": 40", ": -4"), (": 40", ": []"), ("0e0f", "0e0"), ("{}", "7")])
def test_a_damaged_note_says_that_nothing_is_archived(tmp_path, change):
    folder = StreamFolder(tmp_path, "s")
    archive_notes.note_store(tmp_path, Store(URL), Disk())
    archive_notes.note_progress(folder, Progress(URL, IDENTITY.hex(), 40), Disk())
    assert archive_notes.archived_end(folder, IDENTITY) == 40 and archive_notes.noted_identity(folder) == IDENTITY
    (path,) = tmp_path.glob(".archive/progress-*")
    path.write_text(path.read_text().replace(*change))
    assert archive_notes.archived_end(folder, IDENTITY) == 0 and archive_notes.noted_identity(folder) is None
