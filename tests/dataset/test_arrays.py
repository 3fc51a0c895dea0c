import io

import numpy as np
from braceexpand import braceexpand
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from wdsprep.dataset import layout
from wdsprep.dataset.codecs import arrays


@given(hnp.arrays(st.sampled_from(["f2", "f4", "i4", "u1"]), hnp.array_shapes(min_side=0)), st.booleans())
def test_npy_agrees_with_numpy(array, transposed):
    array = array.T if transposed else array
    np.testing.assert_array_equal(np.load(io.BytesIO(arrays.to_npy(array))), array, strict=True)
    np.testing.assert_array_equal(arrays.from_npy(arrays.to_npy(array)), array, strict=True)


@given(hnp.arrays("f4", (2, 3, 4, 4), elements=st.floats(-(2.0**100), 2.0**100, width=32)))
def test_quantisation_is_off_by_at_most_half_a_step(latents):
    codes, ranges = arrays.quantize(latents)
    step = np.ptp(latents.astype(float), (2, 3), keepdims=True) / 255
    rounding = 4e-7 * np.abs(latents).max((2, 3), keepdims=True) + 1e-44
    assert (np.abs(arrays.dequantize(codes, ranges) - latents) <= step / 2 + rounding).all()


@given(
    st.sets(
        st.tuples(st.integers(0, 12) | st.integers(999_998, 1_000_001), st.integers(0, 2)),
        min_size=1,
        max_size=20,
    )
)
def test_the_pattern_names_exactly_the_shards(shards):
    names = [layout.shard_name(*shard) for shard in sorted(shards)]
    assert list(braceexpand(layout.shard_pattern(names))) == names
