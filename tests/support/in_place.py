"""Reads datasets that `add` and `drop` have changed, with `tarfile` alone."""

from pathlib import Path

import kit
import numpy as np

import wdsprep

QUICK = {"device": "cpu", "precision": "fp32", "threads": 1, "quiet": True}


def add(dataset, fields=None, complete=True, **options):
    result = wdsprep.add(dataset, set=fields, **QUICK | options)
    assert result.complete == complete, result
    return result


def samples(dataset):
    """With their groups joined in. Each group must have the shards' KEYs in their order."""
    joined = kit.samples(dataset)
    for group in sorted(Path(dataset).glob("columns/*")):
        for sample, more in zip(joined, kit.samples(group), strict=True):
            assert sample["key"] == more["key"]
            sample |= more
    return joined


def visible_files(dataset):
    return {str(name): data for name, data in kit.snapshot(dataset).items() if name.parts[0] != ".wdsprep"}


def assert_same(ours, theirs, but=()):
    """Both are lists of samples, in any order."""
    theirs = {sample["key"]: sample for sample in theirs}
    assert {sample["key"] for sample in ours} == theirs.keys()
    for sample in ours:
        other = theirs[sample["key"]]
        assert sample.keys() == other.keys()
        for name in sample.keys() - set(but):
            if isinstance(sample[name], np.ndarray):
                assert kit.distance(sample[name], other[name]) < 1e-3, name
            else:
                assert sample[name] == other[name], name
