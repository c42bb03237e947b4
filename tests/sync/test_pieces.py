"""Properties of the low-bit codec, and of the cut into fragments."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from flcommon.codecs import lowbit
from flserver.sync.schedule import MOST_FRAGMENTS, cut

SIDES = st.sampled_from([0, 1, 3, 7, 8, 17, 64, 129, 300])
SHAPES = st.one_of(
    st.lists(SIDES, max_size=2).map(tuple),
    st.tuples(st.integers(1, 5000)),
    st.tuples(SIDES, st.integers(1, 9), st.integers(1, 5), st.integers(1, 3)),
)
BITS, SEEDS = st.sampled_from([*lowbit.GAPS, lowbit.EXACT_BITS]), st.integers(0, 99)


def values_of(shape, seed):
    """With rows of unlike scales, at any size that a change may have."""
    rng = np.random.default_rng(seed)
    rows = np.exp(rng.normal(size=shape[:1] + (1,) * (len(shape) - 1)))
    return np.asarray(rng.normal(size=shape) * rows * 10.0 ** rng.integers(-9, 4), np.float32)


@given(SHAPES, BITS, SEEDS)
def test_bytes_decode_with_less_error_than_input(shape, bits, seed):
    values = values_of(shape, seed)
    data = lowbit.encode(values, bits)
    assert (data.dtype, data.shape) == (np.uint8, (lowbit.size(shape, bits),))
    rounded = lowbit.decode(data, shape, bits, values)
    assert np.linalg.norm(values - rounded) <= 0.9 * np.linalg.norm(values)


@given(SHAPES, BITS, SEEDS)
def test_numpy_and_pytorch_agree(shape, bits, seed):
    values = values_of(shape, seed)
    data = lowbit.encode(values, bits)
    rounded = lowbit.decode(data, shape, bits, values)
    theirs = lowbit.encode(tensor := torch.tensor(values), bits)
    assert np.count_nonzero(theirs != data) <= 0.01 * data.size
    assert lowbit.decode(data, shape, bits, tensor).numpy() == pytest.approx(rounded, 1e-6, 0)


@given(st.integers(16, 100), st.integers(16, 100), BITS, SEEDS)
def test_rows_and_columns_of_zeros_stay_zero(rows, columns, bits, seed):
    rng, values = np.random.default_rng(seed), values_of((rows, columns), seed)
    values *= (rng.random((rows, 1)) < rng.random()) * (rng.random(columns) < rng.random())
    assert not lowbit.decode(lowbit.encode(values, bits), values.shape, bits, values)[
        values == 0
    ].any()


@given(BITS, st.integers(5, 30), st.booleans())
def test_a_row_or_column_far_smaller_than_the_rest_spoils_nothing(bits, decades, is_row):
    values = np.random.default_rng(0).standard_normal((32, 32), np.float32)
    (values if is_row else values.T)[3] *= 10.0**-decades
    rounded = lowbit.decode(lowbit.encode(values, bits), values.shape, bits, values)
    assert np.linalg.norm(values - rounded) <= 0.7 * np.linalg.norm(values)


@given(SHAPES.filter(all), BITS, st.sampled_from([np.nan, np.inf]))
def test_a_value_that_is_not_finite_shows_in_the_bytes(shape, bits, odd):
    values = values_of(shape, 0)
    values.flat[-1] = odd
    with np.errstate(all="ignore"):
        assert not np.isfinite(lowbit.square(lowbit.encode(values, bits), shape, bits))


@given(st.lists(SHAPES, min_size=1, max_size=6), st.integers(1, MOST_FRAGMENTS))
def test_pieces_cover_each_array_exactly_once(shapes, count):
    model = {str(place): np.zeros(shape, int) for place, shape in enumerate([*shapes, (1,)])}
    fragments = cut(model, count)
    for piece in (piece for pieces in fragments for piece in pieces):
        assert model[piece.name][piece.index].shape == piece.shape
        model[piece.name][piece.index] += 1
    assert all((array == 1).all() for array in model.values())
    assert len(fragments) <= count
