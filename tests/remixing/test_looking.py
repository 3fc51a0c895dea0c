import json
import re
import shutil

import kit
import numpy as np
import pytest
from PIL import Image

COLORS = {"red": (200, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 200), "yellow": (200, 200, 30)}


@pytest.fixture
def colored(tmp_path, encode):
    """Red is there three times, and blue is the only small picture."""
    sizes = dict.fromkeys(COLORS, (64, 64)) | {"blue": (40, 40)}
    files = {f"{name}.png": kit.saved(Image.new("RGB", sizes[name], rgb), "PNG") for name, rgb in COLORS.items()}
    files |= {f"red{n}.png": files["red.png"] for n in (2, 3)}
    source = kit.write_files(tmp_path / "in", files)
    return lambda **fields: encode(source, {"vae": None, "measure": True} | fields)


def tiles_by_color(sheet):
    pixels = np.asarray(Image.open(sheet))
    counts = {name: round((pixels == rgb).all(2).sum() / 256**2) for name, rgb in COLORS.items()}
    return {name: count for name, count in counts.items() if count}


@pytest.mark.parametrize(
    ("flags", "said", "shown"),
    [
        ([], "6 samples", {"red": 3, "green": 1, "blue": 1, "yellow": 1}),
        (["--dedup", "exact"], "2 of 6 samples would be dropped (2 duplicate)", {"red": 3}),
        (["--where", "min_side > 50"], "1 of 6 samples would be dropped (1 filtered)", {"blue": 1}),
        (["--where", "min_side > 50", "--dedup", "near"], "3 of 6", {"red": 3, "blue": 1}),
        (["--where", "min_side > 5"], "no sample would be dropped", {}),
    ],
)
def test_a_preview_shows_the_pictures_that_would_be_dropped(colored, cli, remix, tmp_path, flags, said, shown):
    measured = colored()
    for dataset in (measured, remix(measured, shuffle=0, shard_samples=2)):
        before = kit.snapshot(dataset)
        assert said in cli("preview", dataset, "--out", tmp_path / "sheet.png", *flags).out
        assert tiles_by_color(tmp_path / "sheet.png") == shown
        assert kit.snapshot(dataset) == before


def test_a_preview_follows_moved_sources_or_shows_the_kept_images(colored, cli, tmp_path):
    plain, kept = colored(), colored(**{"image.keep": True})
    moved = shutil.move(tmp_path / "in", tmp_path / "moved")
    flags = "--out", tmp_path / "sheet.png", "--dedup", "exact"
    for dataset, more, shown in ((plain, [], {}), (plain, ["--source", moved], {"red": 3}), (kept, [], {"red": 3})):
        run = cli("preview", dataset, *flags, *more)
        assert tiles_by_color(tmp_path / "sheet.png") == shown
        assert ("--source" in run.err) == (not more)


def test_a_remix_is_previewed_beside_its_sources_crops(tmp_path, encode, remix, cli):
    dataset = encode(kit.write_tars(tmp_path / "in", 2, 2), {"image.crop": "random"})
    outputs = [cli("preview", x, "--out", tmp_path / "sheet.png").out for x in (dataset, remix(dataset, shuffle=1))]
    assert re.search(r"4 samples, PSNR", outputs[0])
    assert outputs[0] == outputs[1]


def test_inspect_shows_how_each_number_is_spread(web_set, cli):
    samples, spread = kit.samples(web_set), json.loads(cli("inspect", web_set, "--json").out)["spread"]
    values = {name: [x["measures.json"][name] for x in samples] for name in ("sharpness", "contrast")}
    values |= {"light": [float(x["light"]) for x in samples], "min_side": [40], "aspect": [1.2]}
    values |= {"width": [48], "height": [40]}
    values |= {"meta.aesthetic": [json.loads(x["json"]["meta"])["aesthetic"] for x in samples]}
    assert spread["fields"].keys() == values.keys()
    for name, numbers in values.items():
        expected = np.percentile(numbers, spread["percentiles"], method="nearest")
        assert spread["fields"][name] == pytest.approx(expected, rel=1e-3)
    assert re.search(rf"sharpness +{min(values['sharpness']):g} ", cli("inspect", web_set).out)
