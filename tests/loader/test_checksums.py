import hashlib
import os
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from wdsprep.dataset.manifest import ShardEntry
from wdsprep.dataset.remote.checksums import CHUNK, CheckedShard, DamagedCopy, block_checksums, checksums_size

DATA = random.Random(0).randbytes(CHUNK + 70_001)
offsets = st.integers(0, len(DATA) - 1)
spans = st.lists(st.tuples(offsets, st.integers(1, 200_000)), min_size=1, max_size=4)


@pytest.fixture(scope="module", params=[1, 1000], ids=["large samples", "small samples"])
def copy(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("copy") / "shard"
    path.write_bytes(DATA)
    sizes = {"samples": request.param, "bytes": len(DATA), "buckets": {}}
    shard = ShardEntry(name="shard-000000.tar", source="", sha256=hashlib.sha256(DATA).hexdigest(), **sizes)
    checksums = block_checksums(shard, [DATA[:CHUNK], DATA[CHUNK:]])
    assert len(checksums) == checksums_size(shard)
    return CheckedShard(os.open(path, os.O_RDWR), shard, checksums)


@given(spans, st.integers(0, 200_000))
def test_any_spans_are_read_right_and_a_flipped_bit_in_them_is_noticed(copy, spans, nth):
    pieces = copy.pieces(spans)
    assert pieces == [DATA[offset : offset + size] for offset, size in spans]
    at = spans[-1][0] + nth % len(pieces[-1])
    os.pwrite(copy.descriptor, bytes([DATA[at] ^ 1]), at)
    try:
        with pytest.raises(DamagedCopy):
            copy.pieces(spans)
    finally:
        os.pwrite(copy.descriptor, DATA[at : at + 1], at)
