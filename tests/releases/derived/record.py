"""Made 0.2.0.tar.xz beside it, with that release's code on PYTHONPATH: datasets that were made from prepared ones."""

import os
import shutil
import tarfile
from pathlib import Path

from PIL import Image

import wdsprep

ROOT = Path("/tmp/release")
FIRST = {
    "source": {"unit_size": 3, "caption_template": "ohwx, {caption}"},
    "image": {"size": 8, "crop": "random", "keep": "png"},
    "vae": "none",
}
VIEW = {"views.v": {"size": 8, "store": "pixels"}}
FEWER = {"filter.where": "source_key != 'p1'"}
OPTIONS = {"device": "cpu", "workers": 1, "quiet": True}


def main():
    (ROOT / "photos").mkdir(parents=True)
    for number in range(9):
        Image.effect_noise((24, 12), 60).convert("RGB").save(ROOT / f"photos/p{number}.png")
        (ROOT / f"photos/p{number}.txt").write_text(f"caption {number}")
    for path in (ROOT / "photos").iterdir():
        os.utime(path, (1e9, 1e9))
    wdsprep.prepare(ROOT / "photos", ROOT / "plain", recipe=FIRST, **OPTIONS)
    wdsprep.remix(ROOT / "plain", ROOT / "shuffled", shuffle=0, shard_samples=4, quiet=True)
    for name, fields in (("viewed", VIEW), ("fewer", FEWER)):
        wdsprep.prepare(ROOT / "plain", ROOT / name, set=fields, **OPTIONS)
        wdsprep.prepare(ROOT / "plain", ROOT / f"half-{name}", set=fields, part=(0, 2), **OPTIONS)
    with tarfile.open(Path(__file__).with_name(f"{wdsprep.__version__}.tar.xz"), "w:xz") as tar:
        tar.add(ROOT, ".", filter=lambda member: member.replace(uid=0, gid=0, uname="", gname="", deep=False))
    shutil.rmtree(ROOT)


if __name__ == "__main__":
    main()
