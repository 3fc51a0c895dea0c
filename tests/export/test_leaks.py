"""What an export must not pass on: positions, local paths, credentials and live formulas."""

import csv
import json

import kit
import models
import pytest

import wdsprep
from wdsprep.dataset.reader import Reader
from wdsprep.export.copying import rewrite_dataset
from wdsprep.export.privacy import PublicRecords

SIGNED = "https://anna:hunter2@photos.example/a.jpg?size=2&X-Amz-Signature=5ec2e7"
UNSIGNED = "https://photos.example/a.jpg?size=2"
CAPTIONS = ["=1+1", " @SUM(A1)", "-2", "+x", 'a "b",\r\n=c', "'quoted"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("home of anna")


@pytest.fixture(scope="module")
def private(root, vae_path):
    """As img2dataset leaves its tars. A damaged tar puts more paths into the manifest."""
    files = {}
    for n, caption in enumerate(CAPTIONS):
        exif = json.dumps({"GPS GPSLatitude": "[48, 51, 29]", "Image Make": "Leica"})
        metadata = {"caption": caption, "exif": exif, "path": f"{root}/{n}.jpg", "licence": "by", "url": f"link-{n}"}
        files |= {f"{n}.jpg": kit.jpeg(n), f"{n}.json": json.dumps(metadata)}
    kit.write_tar(root / "in/0.tar", files)
    kit.write(root / "in/1.tar", kit.tar_bytes(kit.pairs([9]))[:700])
    clip = models.save(root / "clip", models.clip_text(), models.clip_tokenizer())
    recipe = {"image": {"size": 32}, "vae": {"model": str(vae_path)}}
    recipe["text"] = {"t": {"model": str(clip), "outputs": ["pooled"]}}
    wdsprep.prepare(root / "in", root / "out", recipe=recipe, device="cpu", threads=1, quiet=True, accept_damaged=True)
    return root / "out"


@pytest.fixture(scope="module")
def signed(private, root):
    """With signed URLs in its records, where `encode` would store none."""

    def sign(member):
        return json.dumps(json.loads(member) | {"url": SIGNED, "meta": json.dumps({"link": SIGNED})}).encode()

    rewrite_dataset(Reader.open(str(private)), root / "signed", lambda count: None, sign)
    return root / "signed"


@pytest.mark.parametrize("is_remixed", [False, True])
def test_the_hub_gets_no_position_and_no_path(private, root, vae_path, cli, tmp_path, is_remixed):
    dataset = private
    if is_remixed:
        dataset, takedown = tmp_path / "remixed", kit.write(root / "takedown.txt", "link-0\n")
        cli("remix", private, "--drop", takedown, "--out", dataset)
    assert "private metadata: exif" in cli("export", dataset, "--format", "hub", "--out", tmp_path / "x").err

    everything = kit.everything_in(tmp_path / "x")
    for secret in ("48, 51", "Leica", "of anna", str(vae_path.parent), "link-0" if is_remixed else "GPS"):
        assert secret.encode() not in everything, secret
    for public, stored in zip(kit.samples(tmp_path / "x"), kit.samples(dataset), strict=True):
        name, metadata = stored["json"]["source_key"], json.loads(stored["json"]["meta"])
        del metadata["exif"]
        assert json.loads(public["json"]["meta"]) == metadata | {"path": f".../{name}.jpg"}
        assert public["json"] | {"meta": ""} == stored["json"] | {"meta": "", "source": ".../0.tar"}
    assert "Good" in cli("verify", tmp_path / "x").out


@pytest.mark.parametrize("format", ["hub", "webdataset", "energon", "mds", "hdf5"])
def test_no_export_passes_on_stored_credentials(signed, cli, tmp_path, format):
    cli("export", signed, "--format", format, "--out", tmp_path / "x")
    everything = kit.everything_in(tmp_path / "x")
    assert UNSIGNED.encode() in everything
    assert b"hunter2" not in everything
    assert b"5ec2e7" not in everything


def test_the_csv_has_no_live_formula_and_the_file_beside_it_has_the_exact_captions(private, cli, tmp_path):
    cli("export", private, "--format", "hdf5", "--out", tmp_path)
    with open(tmp_path / "metadata.csv", newline="") as file:
        cells = [row["text"] for row in csv.DictReader(file)]
    exact = [json.loads(line)["text"] for line in (tmp_path / "metadata.jsonl").read_text().splitlines()]
    assert exact == kit.captions(private)
    assert cells == [*(f"'{text}" for text in exact[:4]), *exact[4:]]
    assert cells[0] == "'=1+1"


HARMLESS = {"label": "/m/01g317", "size": "3/4", "text": "and/or a / b", "file": "cats/1.jpg", "latent": 1, "long": 2}


@pytest.mark.parametrize(
    ("metadata", "public"),
    [
        (HARMLESS, HARMLESS),
        ({"latitude": 48.8, "GPSLongitude": 2.3, "geo": [1, 2], "photo_lat": 1, "id": 7}, {"id": 7}),
        ({"BodySerialNumber": "1", "DateTimeOriginal": "2020", "EXIF:Make": "x", "OwnerName": "Anna"}, {}),
        ({"info": {"xmp": "<x/>", "width": 3}}, {"info": {"width": 3}}),
        ({"info": '{"exif": {"a": 1}, "b": 2}'}, {"info": '{"b": 2}'}),
        ({"tags": [{"name": "GPSLatitude", "value": 48.8}, {"name": "Width"}]}, {"tags": [{}, {"name": "Width"}]}),
        ({"tags": "{'GPSInfo': {2: (48, 51)}}"}, {"tags": ""}),
        ({"a": "/home/anna lee/my photos/1.jpg", "b": "~/x/2.jpg"}, {"a": ".../1.jpg", "b": ".../2.jpg"}),
        ({"a": "C:\\Users\\anna\\1.jpg", "b": "file:///home/anna/2.jpg"}, {"a": ".../1.jpg", "b": ".../2.jpg"}),
        ({"a": "copied from /home/anna/1.jpg today"}, {"a": "copied from .../1.jpg today"}),
        ({"/home/anna/1.jpg": ["s3://annas-bucket/2.jpg"]}, {".../1.jpg": [".../2.jpg"]}),
        ({"a": f"see {SIGNED}"}, {"a": f"see {UNSIGNED}"}),
        ({"a": "[" * 100_000}, {"a": ""}),
    ],
    ids=range(13),
)
def test_what_is_private_in_a_sources_metadata(metadata, public):
    record = PublicRecords()(json.dumps({"meta": json.dumps(metadata)}).encode())
    assert json.loads(json.loads(record)["meta"]) == public
