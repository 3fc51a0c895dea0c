"""A stored video dataset, with no job."""

import dataclasses
import io
import tarfile
from collections import Counter

import made_up
import numpy as np
import pyarrow.parquet as pq

from wdsprep.audit.shard_check import ShardCheck
from wdsprep.dataset import layout
from wdsprep.dataset.codecs.arrays import dequantize, quantize
from wdsprep.dataset.reader import Reader

CONTROL = dataclasses.replace(made_up.CLIPS[0], member="control_latent.npy", view="control")


def shapes_in(tar, member):
    """By plain tarfile and NumPy."""
    with tarfile.open(tar) as file:
        arrays = [np.load(io.BytesIO(file.extractfile(x).read())) for x in file if x.name.endswith(f".{member}")]
    return [[8 * x.shape[3], 8 * x.shape[2], 4 * x.shape[1] - 3] for x in arrays]


def test_the_index_and_the_buckets_have_each_views_frames(tmp_path):
    folder = made_up.write_clips(tmp_path, [16, 1], [*made_up.CLIPS, CONTROL])
    reader = Reader.open(folder)
    first, only_stills = reader.shards
    sizes = reader.shard(0).sizes
    assert sizes[:, 0].tolist() == shapes_in(folder / first.name, "latent.npy")
    assert sizes[:, 1].tolist() == shapes_in(folder / first.name, "control_latent.npy")
    assert first.buckets == {"8x16x9": 4, "16x8": 4, "16x8x5": 4, "16x8x9": 4}
    assert {"16x8 16x8", "16x8x9 16x8", "16x8x9 16x8x9"} <= first.view_buckets.keys()
    assert Counter(first.view_buckets).total() == 16
    assert {"frames", "control.frames"} <= set(pq.read_schema(folder / layout.index_name(first.name)).names)
    assert "frames" not in pq.read_schema(folder / layout.index_name(only_stills.name)).names
    assert not any(ShardCheck(str(folder), reader.columns, {}, True)(entry).faults for entry in reader.shards)

    (folder / layout.index_name(first.name)).unlink()
    assert np.array_equal(Reader.open(folder).shard(0).sizes, sizes)


def test_a_clips_codes_have_one_range_for_each_channel():
    latents = np.random.default_rng(0).normal(size=(2, 3, 4, 5, 6)).astype(np.float32)
    codes, ranges = quantize(latents)
    assert np.array_equal(ranges, np.stack([latents.min((2, 3, 4)), latents.max((2, 3, 4))], -1))
    steps = (ranges[..., 1] - ranges[..., 0]) / 255
    assert (np.abs(dequantize(codes, ranges) - latents).max((2, 3, 4)) <= 0.501 * steps).all()
    assert np.array_equal(dequantize(codes[1, :, :2], ranges[1]), dequantize(codes, ranges)[1, :, :2])
