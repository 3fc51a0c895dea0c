"""Readers of the exports that use no wdsprep code."""

import io
import json
import struct
import tarfile

import numpy as np
import xxhash
import yaml
from PIL import Image


def mds_value(encoding, data):
    if encoding.startswith("ndarray:"):
        shape = struct.unpack_from(f"<{data[0] // 4}I", data, 1)
        return np.frombuffer(data[1 + 4 * len(shape) :], encoding[8:]).reshape(shape)
    if encoding == "bytes":  # an optional view's picture
        return np.asarray(Image.open(io.BytesIO(data))).transpose(2, 0, 1) if data else None
    if encoding in ("png", "jpeg"):
        return np.asarray(Image.open(io.BytesIO(data), formats=[encoding])).transpose(2, 0, 1)
    if encoding == "int":
        return struct.unpack("<q", data)[0]
    return {"str": bytes.decode, "json": json.loads}[encoding](data)


def mds_samples(folder):
    for shard in json.loads((folder / "index.json").read_text())["shards"]:
        data = (folder / shard["raw_data"]["basename"]).read_bytes()
        assert shard["raw_data"]["hashes"] == {"xxh64": xxhash.xxh64_hexdigest(data)}
        count, *offsets = struct.unpack_from(f"<{shard['samples'] + 2}I", data)
        assert (count, offsets[-1]) == (shard["samples"], len(data))
        for start, stop in zip(offsets, offsets[1:], strict=False):
            file = io.BytesIO(data[start:stop])
            sizes = [size or int.from_bytes(file.read(4), "little") for size in shard["column_sizes"]]
            columns = zip(shard["column_names"], shard["column_encodings"], sizes, strict=True)
            yield {name: mds_value(encoding, file.read(size)) for name, encoding, size in columns}


def assert_indexed(folder):
    """Each index must hold what `tarfile` finds, as Energon's own does. Returns the splits."""
    counts = json.loads((folder / ".nv-meta/.info.json").read_text())["shard_counts"]
    assert set(counts) == {str(path.relative_to(folder)) for path in folder.rglob("*.tar")}
    for name, count in counts.items():
        with tarfile.open(folder / name) as tar:
            starts = {}
            for member in tar:
                starts.setdefault(member.name.partition(".")[0], member.offset)
            assert np.fromfile(folder / f"{name}.idx", "<u8").tolist() == [*starts.values(), tar.offset]
        assert count == len(starts)
    return yaml.safe_load((folder / ".nv-meta/split.yaml").read_text())["split_parts"]
