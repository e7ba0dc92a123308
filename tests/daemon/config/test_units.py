import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfstream.daemon.config.units import format_duration, format_size, parse_duration, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    {
        "256MB": 256_000_000,
        "256 MiB": 256 << 20,
        "256mib": 256 << 20,
        "256Mi": 256 << 20,
        "256M": 256 << 20,
        "1e9": 10**9,
        "1.0e+9": 10**9,
        "1.1GB": 1_100_000_000,
        "1_000": 1000,
        "0100": 100,
        " 5 bytes ": 5,
        4096: 4096,
    }.items(),
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    "text", ["", "MB", "-1", "1,5GB", "1,000", "1.5", "1GB 5", "5 MB/s", "1e99", "inf", "9" * 5000]
)
def test_what_is_no_size(text):
    with pytest.raises(ValueError, match=r"Write|Add"):
        parse_size(text)


@pytest.mark.parametrize(
    ("text", "seconds"),
    {"10m": 600, "1h30m": 5400, "1h 30min": 5400, "1.5H": 5400, "90": 90, "250ms": 0.25, "2 weeks": 1_209_600}.items(),
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "6M", "1 month", "1:30", "1h30", "-5s", "nan", "10MB"])
def test_what_is_no_duration(text):
    with pytest.raises(ValueError, match="Write"):
        parse_duration(text)


@given(st.integers(0, 1 << 20), st.sampled_from([1, 1000, 1024, 10**9, 1 << 40]), st.integers(0, 10**11))
def test_what_is_printed_reads_back(count, unit, milliseconds):
    assert parse_size(format_size(count * unit)) == count * unit
    for seconds in (milliseconds / 1000, float(count)):
        assert parse_duration(format_duration(seconds)) == seconds
