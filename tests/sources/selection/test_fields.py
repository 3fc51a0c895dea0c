"""A condition means the same in `encode` and in `remix`."""

import json

import kit
import pytest
from PIL import ImageFilter

import wdsprep

FIELDS = {"vae": None, "image.size": 32}
OPTIONS = {"device": "cpu", "threads": 1, "quiet": True}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Widths grow, and the metadata's shrink. The odd pictures are blurred, whatever their metadata says."""
    root, members = tmp_path_factory.mktemp("fields"), {}
    for n in range(4):
        picture = kit.picture(n, (48 + 10 * n, 40)).filter(ImageFilter.GaussianBlur(8 * (n % 2)))
        metadata = {"width": 78 - 10 * n, "HEIGHT": n, "sharpness": 1000 * (n % 2), "source": f"site{n}", "score": n}
        members |= {f"{n}.jpg": kit.saved(picture), f"{n}.txt": f"caption {n}", f"{n}.json": json.dumps(metadata)}
        members[f"{n}.cls"] = str(n // 2)
    kit.write_tar(root / "in.tar", members)
    kit.write(root / "table.csv", "key,score\n0,3\n1,2\n2,1\n3,0\n")
    wdsprep.prepare(root / "in.tar", root / "all", set=FIELDS | {"measure": True}, **OPTIONS)
    return root


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("width > 60", [2, 3]),
        ("meta.width > 60", [0, 1]),
        ("HEIGHT == 1", [1]),
        ("aspect < 1.3", [0]),
        ("sharpness > 3", [0, 2]),
        ("meta.sharpness > 3", [1, 3]),
        ("txt == 'caption 2'", [2]),
        ("cls == 1", [2, 3]),
        ("source != site1", [0, 2, 3]),
        ("source_key == '3'", [3]),
        ("score > 2", [0]),
        ("meta.score > 2", [3]),
    ],
)
def test_encode_and_remix_keep_the_same_samples(root, tmp_path, condition, expected):
    table = root / "table.csv"
    fields = FIELDS | {"filter.where": condition, "join.table": table, "join.on": "key"}
    wdsprep.prepare(root / "in.tar", tmp_path / "encoded", set=fields, **OPTIONS)
    wdsprep.remix(root / "all", tmp_path / "remixed", where=condition, join=table, join_on="key", quiet=True)
    assert kit.caption_numbers(tmp_path / "encoded") == kit.caption_numbers(tmp_path / "remixed") == expected


def test_the_metadata_never_stands_in_for_a_measure(root, tmp_path, cli):
    cli("remix", root / "all", "--columns", "txt", "--out", tmp_path / "bare")
    run = cli("remix", tmp_path / "bare", "--where", "sharpness > 3", "--out", tmp_path / "out", status=2)
    assert "--set measure=true" in run.err and "meta.NAME" in run.err
