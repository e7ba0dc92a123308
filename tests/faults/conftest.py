import pytest

from tests.faults.bench import Bench


@pytest.fixture
def bench(tmp_path):
    made = []

    def make(**options):
        made.append(Bench(tmp_path, **options))
        return made[-1]

    yield make
    assert all(each.logs.close(60) for each in made)
