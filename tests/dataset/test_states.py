import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from kinds import from_blocks

from wdsprep.dataset.codecs import state_types, states
from wdsprep.dataset.codecs.arrays import to_npy
from wdsprep.dataset.codecs.padding import decode_padded
from wdsprep.dataset.columns import Column, Role

SHAPES = st.tuples(st.integers(0, 3), st.sampled_from([1, 31, 32, 33, 96]))


def column(dtype, width, **settings):
    return Column.array("h", Role.HIDDEN, dtype, (None, width), settings=settings)


@given(hnp.arrays("f4", SHAPES, elements=st.floats(-65504, 65504, width=32)), st.sampled_from([1, 1e-4, 1e-9]))
def test_int8_is_off_by_half_a_step_of_its_own_block(values, factor):
    values, width = values * np.float32(factor), values.shape[1]
    own, stored = column("int8", width), states.to_blocks(torch.from_numpy(values)).numpy()
    assert stored.shape[1:] == state_types.stored_shape(own)[1:]
    assert states.is_finite(own, stored)
    found = states.unpack(own, stored)
    np.testing.assert_array_equal(found, from_blocks(stored, width), strict=True)
    for start in range(0, width, 32):
        block, theirs = values[:, start : start + 32], found[:, start : start + 32]
        largest = np.abs(block).max(1, keepdims=True)
        assert (np.abs(theirs - block) <= largest * (1 / 254 + 1e-3) + 2.0**-23).all()


def test_every_bfloat16_comes_back_as_torch_reads_it():
    bits = np.arange(2**16, dtype=np.uint16).reshape(256, 256)
    expected = torch.from_numpy(bits).view(torch.bfloat16).float().numpy()
    np.testing.assert_array_equal(states.unpack(column("bfloat16", 256), bits), expected, strict=True)
    assert states.is_finite(column("bfloat16", 256), bits[:127])
    assert not states.is_finite(column("bfloat16", 256), bits[:128])


@pytest.mark.parametrize("scale", [np.inf, np.nan, 516])
def test_a_scale_that_gives_no_finite_value_is_found(scale):
    stored = np.frombuffer(b"\x7f" * 4 + np.float16(scale).tobytes(), np.int8)[None]
    assert not states.is_finite(column("int8", 4), stored)


def test_the_integers_of_a_plug_in_are_no_blocks():
    codes = np.arange(34, dtype=np.int8)
    assert states.unpack(Column.array("c", Role.OUTPUT, "int8", (34,)), codes) is codes


@pytest.mark.parametrize("dtype", ["int8", "float16"])
def test_states_go_to_the_places_that_their_mask_marks(dtype):
    masks = np.array([[1, 1, 0, 0], [0, 1, 1, 1], [1, 0, 0, 1], [0, 0, 0, 0]], np.uint8)
    values = torch.randn(4, 4, 40, generator=torch.Generator().manual_seed(0)) * torch.from_numpy(masks)[..., None]
    stored = states.to_blocks(values).numpy() if dtype == "int8" else values.half().numpy()
    columns = {
        "h": column(dtype, 40, padding="trim", mask="m", batched_as="masked"),
        "m": Column.array("m", Role.MASK, "uint8", (4,)),
    }
    members = {"h": [to_npy(row[mask == 1]) for row, mask in zip(stored, masks, strict=True)]}
    batch = decode_padded(members | {"m": list(map(to_npy, masks))}, columns, "max_length")
    np.testing.assert_array_equal(batch["h"], from_blocks(stored, 40) if dtype == "int8" else stored, strict=True)
