import base64
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tarfile
from collections import Counter

import kit
import pyarrow.parquet
import pytest
import servers
from PIL import Image

from wdsprep import UsageError

LOOPBACK = {"source.download.private_hosts": True}
ALLOW = ["--set", "source.download.private_hosts=true"]
NO_VAE = {"vae": "none", "image.keep": True}


@pytest.fixture
def encode_list(encode):
    """`encode`, with leave to download from the loopback server."""
    return lambda sources, fields=None, *rest, **options: encode(sources, LOOPBACK | (fields or {}), *rest, **options)


def url_list(site, path, count):
    rows = [f"{site.add(f'{i}.jpg', kit.jpeg(i))},caption {i},{i}" for i in range(count)]
    return kit.write(path, "\n".join(["Link,alt,score", *rows]))


def test_each_failure_has_its_reason(site, tmp_path, encode_list):
    local = kit.write(tmp_path / "8.jpg", kit.jpeg(0))
    urls = [site.add(f"{i}.jpg", kit.jpeg(i)) for i in range(7)] + [f"{site.url}/7.jpg", local.as_uri()]
    site.faults["1.jpg"] = [servers.status(503)]
    site.faults["2.jpg"] = [servers.trickle(b"HTTP/1.1 200 OK\r\n\r\n")] * 2
    site.faults["3.jpg"] = [servers.trickle(b"HTTP/1.1 200 OK\r\nX-Slow: ")] * 2
    site.faults["4.jpg"] = [lambda request, data: request.serve(data, headers={"X-Robots-Tag": "noai"})]
    site.files["5.jpg"] = b"<html>"
    fields = {"source.download.timeout": 0.4, "source.download.retries": 1}
    out = encode_list(kit.write(tmp_path / "urls.txt", "\n".join(urls)), fields)
    assert [sample["json"]["url"] for sample in kit.samples(out)] == [urls[0], urls[1], urls[6]]
    assert {int(skip["key"].partition("-")[0]): skip["reason"] for skip in kit.skips(out)} == {
        **{2: "download_unreachable", 3: "download_unreachable", 4: "opted_out"},
        **{5: "unreadable_image", 7: "download_failed", 8: "bad_url"},
    }


@pytest.mark.slow
def test_an_outage_is_not_done_and_a_download_is_reused(site, tmp_path, cli, encode_list):
    source, raw = url_list(site, tmp_path / "a.csv", 7), tmp_path / "raw"
    flags = ["--out", raw, "--caption-col", "alt", "--rows", 6, "--set", "source.unit_size=3", *ALLOW]
    for i in (3, 4, 5):
        site.faults[f"{i}.jpg"] = [servers.status(503)]
    assert "outage" in cli("download", source, *flags, "--set", "source.download.retries=0", status=1).out
    site.log.clear()
    cli("download", source, *flags)
    assert sorted(hit.path for hit in site.log) == ["3.jpg", "4.jpg", "5.jpg"]

    site.log.clear()
    fields = {"source.caption": "alt", "source.rows": 6, "source.unit_size": 3, "filter.where": "score != 1"}
    out = encode_list(source, fields, raw=raw)
    assert (kit.captions(out), site.log) == (kit.numbered([0, 2, 3, 4, 5]), [])
    assert json.loads(kit.samples(out)[1]["json"]["meta"])["score"] == "2"
    assert kit.captions(encode_list(raw)) == kit.numbered(range(6))


@pytest.mark.slow
def test_under_torchrun_each_wanted_row_is_fetched_once(site, tmp_path, small):
    source = url_list(site, tmp_path / "a.csv", 16)
    flags = ["--caption-col", "alt", "--set", "source.unit_size=4", "--set", "filter.where=score != 5", *ALLOW]
    kit.finish(kit.start(source, "--out", tmp_path / "out", *small, *flags, launcher=kit.ranks(2)))
    assert Counter(hit.path for hit in site.log) == {f"{i}.jpg": 1 for i in range(16) if i != 5}
    assert kit.captions(tmp_path / "out") == kit.numbered(i for i in range(16) if i != 5)
    first_shard = min(kit.receipt_times(tmp_path / "out").values()) / 1e9
    assert first_shard < max(path.stat().st_mtime for path in (tmp_path / "out/.wdsprep/raw").glob("*.tar"))


@pytest.mark.slow
def test_img2datasets_own_settings(site, tmp_path, encode_list):
    image = kit.jpeg(0)
    columns = {"url": [site.add("a.jpg", image)] * 2, "md5": [hashlib.md5(image).hexdigest(), "0"]}
    settings = {"resize_mode": "keep_ratio", "image_size": 20, "verify_hash": ["md5", "md5"]}
    out = encode_list(
        kit.write(tmp_path / "a.parquet", kit.parquet_bytes(columns)),
        {f"source.download.{name}": x for name, x in settings.items()},
    )
    assert [(s["json"]["width"], s["json"]["height"]) for s in kit.samples(out)] == [(48, 40)]  # the original's
    (downloaded,) = (out / ".wdsprep/raw").glob("*.tar")
    with tarfile.open(downloaded) as tar:
        assert [Image.open(tar.extractfile(x)).size for x in tar if x.name.endswith(".jpg")] == [(24, 20)]
    assert "hash mismatch" in kit.skips(out)[0]["detail"]


def test_the_downloader_connects_to_nothing_but_the_listed_server(site, tmp_path):
    hook = f"""
import sys
def watch(event, arguments):
    if event == "socket.getaddrinfo":
        with open({str(tmp_path / "hosts")!r}, "a") as file:
            print(arguments[0], file=file)
        if arguments[0] != "127.0.0.1":
            raise OSError("blocked by the test")
sys.addaudithook(watch)
"""
    kit.write(tmp_path / "hook/sitecustomize.py", hook)
    command = [
        sys.executable,
        "-m",
        "wdsprep",
        "download",
        url_list(site, tmp_path / "a.csv", 1),
        "--out",
        tmp_path / "raw",
        *ALLOW,
    ]
    environment = {k: v for k, v in os.environ.items() if "ALBUMENT" not in k} | {"PYTHONPATH": str(tmp_path / "hook")}
    subprocess.run(command, env=environment, check=True)
    assert set((tmp_path / "hosts").read_text().split()) == {"127.0.0.1"}


def test_without_the_extra_the_error_gives_the_install_command(site, tmp_path, encode_list, monkeypatch):
    monkeypatch.setitem(sys.modules, "img2dataset", None)
    with pytest.raises(UsageError, match=r"pip install '.\[urls\]'"):
        encode_list(url_list(site, tmp_path / "a.csv", 1))


@pytest.mark.slow
def test_two_lists_that_look_alike_stay_two_and_resizing_keeps_rotation_and_depth(site, tmp_path, encode_list):
    exif = Image.Exif()
    exif[0x0112] = 6
    images = {"x": kit.saved(kit.picture(0), exif=exif), "y": kit.saved(Image.new("I;16", (20, 20), 20000), "PNG")}
    x, y = (kit.write(tmp_path / name / "urls.txt", site.add(name, data)) for name, data in images.items())
    shutil.copystat(x, y)
    rotated, deep = kit.samples(encode_list([x, y], {"source.download.resize_mode": "no", "image.keep": True}))
    assert (rotated["json"]["width"], rotated["json"]["height"]) == (40, 48)
    assert (deep["png"] == 78).all()


@pytest.mark.slow
def test_a_lists_own_key_label_and_nested_caption(site, tmp_path, encode_list):
    rows = [
        {"url": site.add(f"{n}.jpg", kit.jpeg(n)), "key": f"{2 - n:09d}", "kind": n + 5, "llm": {"short": f"text {n}"}}
        for n in range(3)
    ]
    source = kit.write(tmp_path / "a.jsonl", "\n".join(map(json.dumps, rows)))
    fields = {"join.table": kit.write(tmp_path / "keep.jsonl", '{"key": "000000000"}'), "join.on": "key"}
    out = encode_list(source, fields | {"vae": "none", "source.label": "kind", "source.caption": "llm.short"})
    assert [(sample["txt"], sample["cls"]) for sample in kit.samples(out)] == [("text 2", 7)]


@pytest.mark.slow
def test_an_accepted_outage_is_fetched_again_unless_it_is_accepted_again(site, tmp_path, cli, encode_list):
    source, raw = url_list(site, tmp_path / "a.csv", 3), tmp_path / "raw"
    site.every = servers.status(503)
    cli("download", source, "--out", raw, "--accept-damaged", "--set", "source.download.retries=0", *ALLOW, status=2)
    site.every = None
    with pytest.raises(UsageError, match="download_unreachable"):
        encode_list(source, {"vae": "none"}, raw=raw, accept_damaged=True)
    assert len(kit.samples(encode_list(source, {"vae": "none"}, raw=raw))) == 3


@pytest.mark.slow
def test_resizing_keeps_profiles_the_background_and_the_size_and_skips_a_damaged_jpeg(site, tmp_path, encode_list):
    whole = kit.jpeg(0, (200, 200))
    images = {
        "profiled": kit.saved(Image.new("RGB", (400, 300), (202, 30, 30)), "PNG", icc_profile=kit.swapped_profile()),
        "transparent": kit.saved(Image.new("RGBA", (64, 64), (90, 90, 90, 0)), "PNG"),
        "damaged": whole[: len(whole) // 2] + whole[-2:],
    }
    source = kit.write(tmp_path / "urls.txt", "\n".join(site.add(*item) for item in images.items()))
    resizing = {"source.download.resize_mode": "center_crop", "source.download.image_size": 64}
    out = encode_list(source, resizing | {"vae": "none", "image.keep": True, "image.background": [0, 0, 0]})
    profiled, transparent = kit.samples(out)
    assert abs(profiled["png"].astype(int) - (30, 30, 202)).max() <= 3
    assert [profiled["json"][name] for name in ("width", "height", "crop")] == [400, 300, [50, 0, 350, 300]]
    assert transparent["png"].max() == 0
    assert [skip["reason"] for skip in kit.skips(out)] == ["failed_to_resize"]


def test_credentials_are_sent_and_then_neither_stored_nor_printed(site, tmp_path, cli):
    urls = [site.add(f"{n}.jpg", kit.jpeg(n)) for n in range(2)] + [f"{site.url}/gone.jpg"]
    signed = [url.replace("://", "://bob:S3CRET@") + "?id=7&X-Amz-Signature=S3CRET" for url in urls]
    source = kit.write(tmp_path / "a.csv", "url,thumbnail\n" + "".join(f"{url},{url}\n" for url in signed))
    site.every = lambda request, data: request.serve(data) if data and "S3CRET" in request.path else request.reply(403)
    out = tmp_path / "out"
    runs = cli("encode", source, "--out", out, "--vae", "none", "--size", 32, *ALLOW), cli("inspect", out)
    assert {hit.token for hit in site.log} == {f"Basic {base64.b64encode(b'bob:S3CRET').decode()}"}
    assert [sample["json"]["url"] for sample in kit.samples(out)] == [f"{url}?id=7" for url in urls[:2]]
    assert f"{urls[2]}?id=7" in kit.skips(out)[0]["detail"]
    unpacked = [pyarrow.parquet.read_table(path).to_pylist() for path in out.rglob("*.parquet")]
    surveys = [json.loads(path.read_text())["addresses"] for path in out.rglob("*.survey")]
    assert b"S3CRET" not in kit.everything_in(out) + str((runs, unpacked)).encode()
    assert not any(surveys)


@pytest.mark.slow
def test_an_update_keeps_the_samples_and_keys_of_dead_links(site, tmp_path, encode, encode_list):
    def write_list(rows):
        return kit.write(tmp_path / "a.csv", "url,caption\n" + "".join(f"{site.url}/{row}\n" for row in rows))

    site.files |= {f"{n}.jpg": kit.jpeg(n) for n in range(5)}
    fields = NO_VAE | {"source.unit_size": 3}
    out = encode_list(write_list(["0.jpg,a", "1.jpg?sig=old,b", "2.jpg,c", "0.jpg,a again", "3.jpg,d"]), fields)
    before = {sample["txt"]: sample for sample in kit.samples(out)}
    assert len({sample["key"] for sample in before.values()}) == 5

    site.files, site.log = {"4.jpg": site.files["4.jpg"]}, []
    source = write_list(["1.jpg?sig=new,b", "0.jpg,a", "3.jpg,d edited", "0.jpg,a again", "4.jpg,e"])
    after = {sample["txt"]: sample for sample in kit.samples(encode_list(source, fields, out, update=True))}
    assert (sorted(after), [hit.path for hit in site.log]) == (["a", "a again", "b", "d edited", "e"], ["4.jpg"])
    for new, old in {"a": "a", "a again": "a again", "b": "b", "d edited": "d"}.items():
        assert after[new]["key"] == before[old]["key"]
        assert (after[new]["png"] == before[old]["png"]).all()

    for tar in (out / ".wdsprep/raw").glob("*.tar"):
        tar.write_bytes(tar.read_bytes().replace(b"JFIF", b"JFIf"))
    encode_list(source, fields, raw=out / ".wdsprep/raw", complete=False)
    assert "is damaged; delete it" in str(encode.result.failures)


@pytest.mark.slow
def test_an_update_takes_no_other_rows_picture_and_needs_leave_to_lose_dead_links(site, tmp_path, encode_list):
    def write_list(*numbers):
        rows = "".join(f"{site.url}/get?w=9&s={n:032x},a cat\n" for n in numbers)
        return kit.write(tmp_path / "a.csv", "url,caption\n" + rows)

    site.answer = lambda request, path, query: request.serve(kit.jpeg(int(query["s"][0], 16)))
    out = encode_list(write_list(1), NO_VAE)
    encode_list(write_list(2, 1), NO_VAE, out, update=True)
    stored = [sample["json"]["sha256"] for sample in kit.samples(out)]
    assert stored == [hashlib.sha256(kit.jpeg(n)).hexdigest() for n in (2, 1)]
    shutil.rmtree(out / ".wdsprep/raw")
    with pytest.raises(UsageError, match="no longer in the raw folder.*--missing drop"):
        encode_list(write_list(2, 1, 3), NO_VAE, out, update=True)


@pytest.mark.slow
def test_a_receipt_that_lists_no_pictures_vouches_for_its_tar(site, tmp_path, encode_list):
    """Earlier releases wrote such receipts, and noted no versions."""
    out = encode_list(url_list(site, tmp_path / "a.csv", 2), NO_VAE)
    (receipt,), (tar,) = (list((out / ".wdsprep/raw").glob(pattern)) for pattern in ("*.json", "*.tar"))
    receipt.write_text('{"images": 2, "failures": {}, "outage": false}')
    tar.rename(receipt.with_suffix(".tar"))
    shutil.rmtree(out / ".wdsprep/raw/.wdsprep/versions")
    site.files.clear()
    assert kit.digests(encode_list(tmp_path / "a.csv", NO_VAE, raw=out / ".wdsprep/raw")) == kit.digests(out)
    source = kit.write(tmp_path / "a.csv", (tmp_path / "a.csv").read_text().replace("caption", "edited"))
    assert len(kit.samples(encode_list(source, NO_VAE, out, update=True))) == 2


def test_a_private_list_stops_the_job_until_it_is_allowed(site, tmp_path, cli):
    flags = [url_list(site, tmp_path / "a.csv", 2), "--out", tmp_path / "out"]
    encoding = ["encode", *flags, "--vae", "none", "--size", 32]
    assert "source.download.private_hosts" in cli(*encoding, status=2).err
    assert "source.download.private_hosts" in cli("download", *flags[:2], tmp_path / "raw", status=2).err
    assert site.log == []
    cli(*encoding, *ALLOW)
    assert kit.manifest(tmp_path / "out")["samples"] == 2


@pytest.mark.slow
def test_allowing_private_hosts_does_not_void_a_started_run(site, tmp_path, encode):
    sources = [kit.write_tar(tmp_path / "0.tar", kit.pairs([9])), url_list(site, tmp_path / "a.csv", 2)]
    out = encode(sources, NO_VAE, part=(0, 2))
    done = kit.receipt_times(out)
    assert len(kit.samples(encode(sources, NO_VAE | LOOPBACK, out))) == 3
    assert done.items() < kit.receipt_times(out).items()


def test_cocos_urls_may_not_be_private_either(site, tmp_path, encode):
    images = [{"id": 0, "file_name": "0.jpg", "coco_url": site.add("0.jpg", kit.jpeg(0))}]
    document = {"images": images, "annotations": [{"image_id": 0, "caption": "a cat"}]}
    with pytest.raises(UsageError, match="source.download.private_hosts"):
        encode(kit.write(tmp_path / "captions.json", json.dumps(document)), NO_VAE)
    assert site.log == []
