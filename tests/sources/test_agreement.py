"""The same photos through every kind of source give the same captions and latents.

The photos are made here. To use others, set WDSPREP_TEST_COCO to a folder with `images/` and
`annotations/captions.json`; WDSPREP_TEST_VAE names a model to use in place of the small one.
"""

import csv
import io
import json
import os
from pathlib import Path

import kit
import marks
import numpy as np
import pytest


@pytest.fixture(scope="module")
def photos():
    """Triples of name, JPEG and caption, in order."""
    if not (root := os.environ.get("WDSPREP_TEST_COCO")):
        return [(f"{i:03d}", kit.jpeg(i), f'caption, "{i}"') for i in range(9)]
    document = json.loads(Path(root, "annotations/captions.json").read_text())
    first = {entry["image_id"]: entry["caption"].strip() for entry in reversed(document["annotations"])}
    images = sorted(document["images"], key=lambda image: image["file_name"])
    return [(x["file_name"][:-4], Path(root, "images", x["file_name"]).read_bytes(), first[x["id"]]) for x in images]


class Offer:
    def __init__(self, photos, folder, request):
        self.photos, self.folder, self.get = photos, folder, request.getfixturevalue
        self.files = {n: x for k, data, text in photos for n, x in ((f"{k}.jpg", data), (f"{k}.txt", text.encode()))}
        items, half = list(self.files.items()), len(photos) // 2 * 2
        self.tars = {"0.tar": kit.tar_bytes(items[:half]), "1.tar": kit.tar_bytes(items[half:])}

    def serve(self, files):
        return [self.get("site").add(name, data) for name, data in files.items()]

    def upload(self, files):
        for name, data in files.items():
            self.get("bucket").client.pipe_file(f"{self.get('bucket').url}/d/{name}", data)
        return f"{self.get('bucket').url}/d"

    def publish(self, files):
        self.get("hub").commit({"README.md": b"about", **{f"data/{name}": data for name, data in files.items()}})
        return "hf://datasets/own/name"

    def rows(self):
        urls = self.serve({f"{key}.jpg": data for key, data, _ in self.photos})
        return {"url": urls, "caption": [text for *_, text in self.photos]}

    def table(self, columns, **options):
        text = io.StringIO()
        csv.writer(text, **options).writerows([list(columns), *zip(*columns.values(), strict=True)])
        return text.getvalue()

    def embedded(self):
        images = [{"bytes": data, "path": f"{key}.jpg"} for key, data, _ in self.photos]
        return kit.parquet_bytes({"image": images, "text": [text for *_, text in self.photos]}, row_group_size=4)

    def coco(self):
        rows = self.rows()
        images = [{"id": n, "file_name": f"{x[0]}.jpg", "coco_url": rows["url"][n]} for n, x in enumerate(self.photos)]
        notes = [{"image_id": n, "caption": text} for n, text in enumerate(rows["caption"])]
        return json.dumps({"images": images, "annotations": notes + [x | {"caption": "later"} for x in notes]})

    def with_metadata(self):
        names = [f"{key}.jpg" for key, *_ in self.photos]
        table = self.table({"file_name": names, "text": [text for *_, text in self.photos]})
        return {name: self.files[name] for name in names} | {"metadata.csv": table}


WAYS = {
    "http range": lambda o: o.serve(o.tars)[0].replace("0.tar", "{0..1}.tar"),
    "hub": lambda o: o.publish(o.tars),
    "hub glob": lambda o: o.publish(o.tars) + "@main/data/*.tar",
    "hub resolve": lambda o: (
        o.publish(o.tars) and f"{o.get('hub').url}/datasets/own/name/resolve/main/data/{{0..1}}.tar"
    ),
    "hub parquet": lambda o: o.publish({"train.parquet": o.embedded()}),
    "hub folder": lambda o: o.publish(o.files) + "/data",
    "s3 range": lambda o: o.upload(o.tars) + "/{0..1}.tar",
    "s3 prefix": lambda o: o.upload(o.tars),
    "s3 folder": lambda o: o.upload(o.files) + "/",
    "pipe": lambda o: f"pipe:cat '{kit.write_files(o.folder, o.tars)}'/{{0..1}}.tar",
    "shard list": lambda o: kit.write(o.folder / "shards.txt", "\r\n".join(["# all", *o.serve(o.tars)])),
    "folder": lambda o: kit.write_files(o.folder, o.files),
    "folder with metadata": lambda o: kit.write_files(o.folder, o.with_metadata()),
    "zip": lambda o: kit.write(o.folder / "a.zip", kit.zip_bytes(o.files)),
    "remote zip": lambda o: o.serve({"a.zip": kit.zip_bytes(o.with_metadata())}),
    "parquet": lambda o: kit.write(o.folder / "a.parquet", o.embedded()),
    "csv": lambda o: kit.write(o.folder / "a.csv", o.table(o.rows())),
    "remote tsv": lambda o: o.serve({"a.tsv": o.table(o.rows(), delimiter="\t")})[0] + "?download=true",
    "parquet list": lambda o: o.serve({"a.parquet": kit.parquet_bytes(o.rows())}),
    "jsonl": lambda o: kit.write(
        o.folder / "a.jsonl",
        "\n".join(json.dumps({"URL": u, "TEXT": t}) for u, t in zip(*o.rows().values(), strict=True)),
    ),
    "coco urls": lambda o: kit.write(o.folder / "captions.json", o.coco()),
    "coco zip": lambda o: o.serve({"a.zip": kit.zip_bytes({"annotations/captions_val.json": o.coco()})}),
    "coco folder": lambda o: (
        kit.write_files(o.folder, {f"val/{n}": x for n, x in o.files.items()})
        and kit.write(o.folder / "annotations/captions_val.json", o.coco().replace("http://", "unused://"))
    ),
}
_expected = {}


@pytest.mark.parametrize("way", marks.slow_for(["remote tsv", "parquet list", "jsonl", "s3 folder"], WAYS))
def test_a_source_agrees_with_the_local_tar(way, photos, tmp_path, request, encode, vae_path):
    offer = Offer(photos, tmp_path / "in", request)
    fields = {"vae.latent": "mean", "vae.model": os.environ.get("WDSPREP_TEST_VAE", vae_path)}
    fields["source.download.private_hosts"] = True
    if not _expected:
        local = encode(kit.write_tar(tmp_path / "local.tar", offer.files), fields, batch_size=1)
        _expected["latents"] = kit.stack(local)
    out = encode(WAYS[way](offer), fields, batch_size=1)
    assert kit.captions(out) == [text for *_, text in photos]
    np.testing.assert_array_equal(kit.stack(out), _expected["latents"])
    assert kit.skips(out) == []
