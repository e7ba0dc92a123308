from tfstream.daemon.readers.read_throttle import ReadThrottle
from tfstream.limits import MIB


def second_of_ingest(pace, start, *, busy, rate, backlog=0):
    for number in range(100):
        began = start + number / 100
        pace.worked(began, began + busy / 100, rate // 100, backlog)


def test_reads_are_free_beside_an_ingest_that_has_time_to_spare():
    pace = ReadThrottle()
    second_of_ingest(pace, 10, busy=0.3, rate=400 * MIB)
    assert [pace.due(4 * MIB, 11) for _ in range(100)] == [11] * 100


def test_reads_share_a_quarter_of_a_busy_ingest_and_are_free_again_after_it():
    for load in ({"busy": 0.9}, {"busy": 0.1, "backlog": 32 * MIB}):
        pace = ReadThrottle()
        second_of_ingest(pace, 10, rate=400 * MIB, **load)
        dues = [pace.due(4 * MIB, 11) for _ in range(26)]
        assert dues[0] == 11 and 11.95 < dues[-1] < 12.05
        assert pace.due(4 * MIB, 11.5) == 11.5


def test_reads_are_free_as_soon_as_ingest_has_stopped_and_all_is_written():
    pace = ReadThrottle()
    second_of_ingest(pace, 10, busy=0.9, rate=400 * MIB, backlog=MIB)
    assert [pace.due(100 * MIB, 11.1) for _ in range(2)][-1] > 12
    pace.worked(11.1, 11.1, 0, 0)
    assert [pace.due(100 * MIB, 11.13) for _ in range(2)] == [11.13] * 2


def test_reads_never_starve():
    pace = ReadThrottle()
    second_of_ingest(pace, 10, busy=1.0, rate=100)
    assert [pace.due(64 * MIB, 11) for _ in range(2)] == [11, 12]
