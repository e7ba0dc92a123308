"""FieldStats against numpy and exact fractions."""

import statistics
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tfstream import Field, FieldStats, RefusedError
from tfstream.schema.arrays import objects


def stats_of(values, cuts=(), field=None, **options):
    stats = FieldStats(field or Field(values.dtype, values.shape[1:]), **options)
    for part in np.split(np.arange(len(values)), sorted(cuts)):
        stats.add(values[part], part)
    return stats


def assert_matches(stats, values, axis=0):
    masked = np.ma.masked_invalid(values.astype(np.float64))
    for name in ("min", "max", "mean", "std"):
        expected = np.ma.filled(getattr(masked, name)(axis=axis), np.nan)
        np.testing.assert_allclose(getattr(stats, name), expected, rtol=1e-9, atol=1e-9, err_msg=name)
    bad = np.ma.getmaskarray(masked).reshape(len(values), -1)
    assert (stats.count, stats.nans) == (len(values), bad.sum())
    assert stats.first_nan == (np.flatnonzero(bad.any(axis=1))[0] if bad.any() else None)


@settings(max_examples=120, deadline=None, derandomize=True)
@given(
    dtype=st.sampled_from(["bool", "uint8", "int8", "int16", "uint32", "int64", "float16", "float32", "float64"]),
    shape=st.sampled_from([(), (1,), (3,), (2, 3), (60,), (40, 30, 3)]),
    count=st.sampled_from([1, 2, 7, 300]),
    faults=st.sampled_from([0, 1, 5]),
    seed=st.integers(0, 1000),
)
def test_any_cut_merge_and_pooling_gives_what_numpy_does(dtype, shape, count, faults, seed):
    rng = np.random.default_rng(seed)
    values = (rng.integers(0, 120, (count, *shape)) * (rng.random((count, *shape)) < 0.7)).astype(dtype)
    if values.dtype.kind == "f":
        values = (values / 7 - 5).astype(dtype)
        values.flat[rng.integers(0, values.size, faults)] = rng.choice([np.nan, np.inf, -np.inf], faults)
    stats = stats_of(values, rng.integers(0, count + 1, 3))
    assert_matches(stats, values)
    assert_matches(stats.pooled(), values, None)
    if shape:
        assert_matches(stats.pooled(keep=-1), values, tuple(range(len(shape))))
    cut = rng.integers(0, count + 1)
    later = FieldStats(Field(dtype, shape))
    later.add(values[cut:], np.arange(cut, count))
    later.merge(stats_of(values[:cut]))
    assert_matches(later, values)


@pytest.mark.parametrize(
    "values",
    [
        1_767_000_000_000_000_001 + np.arange(1000) % 7,
        np.array([2**64 - 1, 0, 2**63, 5], np.uint64),
        np.array([-(2**63), 2**63 - 1, 0]),
        1e9 + np.arange(70_000) % 3 / 1024,
    ],
)
def test_a_small_deviation_survives_a_large_mean(values):
    stats = stats_of(values, [1, 3])
    exact = list(map(Fraction, values.tolist()))
    assert (stats.min, stats.max) == (values.min(), values.max())
    assert stats.min.dtype == values.dtype
    assert stats.std == pytest.approx(statistics.pstdev(exact), rel=1e-9)
    assert stats.mean == pytest.approx(float(statistics.mean(exact)), rel=1e-12, abs=1e-12 * stats.std)


@pytest.mark.parametrize("dtype", ["uint8", "float32", "float64"])
def test_a_constant_has_no_deviation(dtype):
    stats = stats_of(np.full((1000, 64), 251.1).astype(dtype), [10])
    assert not stats.std.any() and stats.pooled().std == 0


def test_a_deviation_too_large_to_square_is_infinite():
    stats = stats_of(np.array([[1, 1], [1e160, 3]]))
    assert stats.std.tolist() == [np.inf, 1] and stats.pooled().std == np.inf and stats.nans == 0


def test_axes_that_vary_are_pooled():
    rng = np.random.default_rng(0)
    clouds = [rng.normal(size=(3, n)).astype(np.float32) for n in (4, 0, 9, 1)]
    clouds[2][1, 8] = np.nan
    stats = stats_of(objects(clouds), [2], Field("float32", (3, None)))
    assert (stats.count, stats.nans, stats.first_nan, stats.shape) == (4, 1, 2, (3,))
    np.testing.assert_allclose(stats.mean, np.nanmean(np.concatenate(clouds, 1, dtype=float), 1))
    assert stats.finite.tolist() == [14, 13, 14]
    turned = stats_of(objects(cloud.T for cloud in clouds), [2], Field("float32", (None, 3)))
    assert (turned.mean.tolist(), turned.first_nan) == (stats.mean.tolist(), 2)


def test_complex_numbers_times_and_small_floats():
    assert stats_of(np.array([1 + 2j, 3 + 6j], np.complex64)).mean.tolist() == [2, 4]
    assert stats_of(np.array([1, 2, np.nan], ml_dtypes.bfloat16)).mean == 1.5
    times = stats_of(np.array(["2026-01-03", "NaT", "2026-01-01"], "M8[D]"))
    assert (str(times.min), str(times.max), times.std, times.first_nan) == ("2026-01-01", "2026-01-03", 1, 1)


@pytest.mark.parametrize("shape", [(), (2,), (0,), (0, 3)])
def test_no_values_give_nan(shape):
    stats = FieldStats(Field("int32", shape), quantiles=True)
    for result in (stats, stats.pooled()):
        assert np.isnan([result.min, result.max, result.mean, result.std, result.quantile(0.5)]).all()
    assert "0 samples" in repr(stats)


def test_quantiles_are_exact_for_few_samples_and_close_for_many():
    values = np.random.default_rng(0).random((600_000, 2, 2)) + np.arange(600_000)[:, None, None] / 600_000
    few = stats_of(values[:500], [7], quantiles=True)
    np.testing.assert_allclose(few.quantile([0.1, 0.5]), np.quantile(values[:500], [0.1, 0.5], axis=0))
    np.testing.assert_allclose(few.pooled(keep=0).quantile(0.9), np.quantile(values[:500], 0.9, axis=(0, 2)))
    many = stats_of(values[:50_000], quantiles=True)
    many.merge(stats_of(values[50_000:], range(0, 550_000, 30_000), quantiles=True))
    for q in (0.01, 0.5, 0.99):
        np.testing.assert_allclose(many.quantile(q), np.quantile(values, q, axis=0), atol=0.01)


def test_misuse_is_refused():
    stats = FieldStats(Field("float32", 3))
    for call, message in [
        (lambda: stats.quantile(0.5), "without quantiles"),
        (lambda: stats.pooled(keep=1), "distinct axes"),
        (lambda: stats.merge(FieldStats(Field("float32", 4))), "cannot be merged"),
    ]:
        with pytest.raises(RefusedError, match=message):
            call()
