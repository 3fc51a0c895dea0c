"""Folders, zips, parquet and COCO."""

import json
import random

import kit
import pytest

from wdsprep import UsageError

IMAGE = kit.jpeg(0)
NO_VAE = {"vae": "none"}


@pytest.fixture(params=["folder", "zip", "zip of a folder"])
def offer(request, tmp_path):
    def make(files):
        if request.param == "folder":
            return kit.write_files(tmp_path / "in", files)
        prefix = "data/" if request.param == "zip of a folder" else ""
        return kit.write(tmp_path / "in.zip", kit.zip_bytes({prefix + name: x for name, x in files.items()}))

    return make


def listed(out, member):
    return [(sample["json"]["source_key"], sample.get(member)) for sample in kit.samples(out)]


def test_top_level_folders_are_classes(offer, encode):
    junk = {"__MACOSX/cat/._a.jpg": b"x", "dog/.DS_Store": b"x", "README.md": "about"}
    out = encode(offer({"dog/z/b.jpg": IMAGE, "cat/a.JPG": IMAGE, "root.jpg": IMAGE} | junk), NO_VAE)
    assert listed(out, "cls") == [("cat/a", 0), ("dog/z/b", 1), ("root", -1)]
    assert kit.manifest(out)["classes"] == ["cat", "dog"]
    assert "txt" not in kit.manifest(out)["columns"]
    assert kit.skips(out) == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_dataset_json_gives_the_labels(offer, encode, encoding):
    labels = json.dumps({"labels": [["0\\a.jpg", 7], ["./1/b.jpg", 3]]}).encode(encoding)
    out = encode(offer({"0/a.jpg": IMAGE, "1/b.jpg": IMAGE, "1/c.jpg": IMAGE, "dataset.json": labels}), NO_VAE)
    assert listed(out, "cls") == [("0/a", 7), ("1/b", 3), ("1/c", -1)]


def test_a_label_for_an_image_that_is_not_there_is_pointed_out(offer, encode, capfd):
    encode(offer({"a.jpg": IMAGE, "dataset.json": '{"labels": [["a.jpg", 1], ["typo.jpg", 2]]}'}), NO_VAE)
    assert "such as typo.jpg" in capfd.readouterr().err


def test_metadata_tables_give_captions_labels_and_fields(offer, encode):
    files = {
        "x/metadata.csv": "\ufefffile_name;Text;label;score\r\né.jpg;one;dog;9\r\ngone.jpg;two;cat;9\r\n",
        "y/metadata.jsonl": '{"file_name": "b.jpg", "caption": "three", "label": "cat", "score": 6}\n'
        '{"file_name": "c.jpg", "caption": "four", "label": "cat", "score": 1}',
        **dict.fromkeys(["x/e\u0301.jpg", "y/b.jpg", "y/c.jpg"], IMAGE),
    }
    out = encode(offer(files), NO_VAE | {"filter.where": "score >= 5"})
    assert [(s["txt"], s["cls"]) for s in kit.samples(out)] == [("one", 1), ("three", 0)]
    assert [(skip["key"], skip["reason"]) for skip in kit.skips(out)] == [
        ("y/c", "filtered"),
        ("x/gone.jpg", "no_image"),
    ]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.jpg": IMAGE, "metadata.csv": "file_name,text\nC:\\b.jpg,x"}, "names none of its images"),
        ({"a.jpg": IMAGE, "dataset.json": '{"labels": [["a.jpg", "cat"]]}'}, "not a whole number"),
        ({"a.jpg": IMAGE, "dataset.json": '{"labels": [1'}, "must hold"),
        ({"a.npy": "1", "b.npy": "2"}, "no images.*2 .npy"),
    ],
)
def test_unusable_folders(offer, encode, files, message):
    with pytest.raises(UsageError, match=message):
        encode(offer(files), NO_VAE)


def test_a_folder_is_sliced_and_can_hold_its_own_output(tmp_path, encode):
    folder = kit.write_files(tmp_path / "in", kit.pairs(range(7)))
    (folder / "loop").symlink_to(folder)
    (folder / "00009.jpg").symlink_to(tmp_path / "nowhere")
    for _ in range(2):
        out = encode(folder, {"source.unit_size": 3}, folder / "out")
    assert (kit.captions(out), len(kit.digests(out))) == (kit.numbered(range(7)), 3)
    assert kit.manifest(out)["skipped"] == {"broken_link": 1}
    kit.write(folder / "00001.txt", "edited")
    with pytest.raises(UsageError, match="another source"):
        encode(folder, {"source.unit_size": 3}, out)


def test_a_flag_settles_a_mixed_folder(tmp_path, encode):
    folder = kit.write_files(kit.write_tars(tmp_path / "in", 1, 1), kit.pairs([5]))
    with pytest.raises(UsageError, match="--kind"):
        encode(folder)
    assert kit.captions(encode(folder, {"source.kind": "tar"})) == kit.numbered([0])
    assert kit.captions(encode(folder, {"source.kind": "folder"})) == kit.numbered([5])


def test_a_damaged_zip_member_is_skipped_and_a_cut_zip_refused(tmp_path, encode):
    data = kit.zip_bytes(kit.pairs(range(3)), compression=0)
    out = encode(kit.write(tmp_path / "a.zip", data.replace(b"caption 1", b"cAption 1")), NO_VAE)
    assert (kit.captions(out), kit.manifest(out)["skipped"]) == (kit.numbered([0, 2]), {"damaged": 1})
    with pytest.raises(UsageError, match="cut off"):
        encode(kit.write(tmp_path / "b.zip", data[:2000]))


def test_parquet_as_the_datasets_library_writes_it(tmp_path, encode):
    import datasets

    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["zebra", "ant"]))
    rows = {"image": [{"bytes": IMAGE, "path": None}] * 4 + [None], "label": [1, 0, -1, 1, 0]}
    datasets.Dataset.from_dict(rows, features).to_parquet(tmp_path / "train", batch_size=2)
    out = encode(tmp_path / "train", {"source.unit_size": 2})
    assert listed(out, "cls") == [("0", 1), ("1", 0), ("2", -1), ("3", 1)]
    assert (kit.manifest(out)["classes"], kit.manifest(out)["skipped"]) == (["zebra", "ant"], {"no_image": 1})
    assert len(kit.receipt_times(out)) == 3


ON_LOOPBACK = {"source.download.private_hosts": True}


@pytest.fixture
def coco(site):
    images = [{"id": n, "file_name": f"{n}.jpg", "coco_url": site.add(f"{n}.jpg", kit.jpeg(n))} for n in range(6)]
    notes = [{"image_id": n, "caption": f"{n}{letter}"} for letter in "ab" for n in (4, 2, 0, 1, 3)]
    return json.dumps({"images": images, "annotations": notes})


def test_coco_order_shuffle_and_all_captions(tmp_path, encode, site, coco):
    source, order = kit.write(tmp_path / "captions.json", coco.encode("utf-8-sig")), [4, 2, 0, 1, 3]
    assert kit.captions(encode(source, ON_LOOPBACK | {"source.coco.captions": "all"})) == [
        f"{n}{x}" for n in order for x in "ab"
    ]
    assert encode.result.skipped == {"no_caption": 1}
    random.Random(3).shuffle(order)
    del site.files["2.jpg"]
    assert kit.captions(encode(source, ON_LOOPBACK | {"source.coco.shuffle": 3})) == [f"{n}a" for n in order if n != 2]
    assert encode.result.skipped == {"download_failed": 1, "no_caption": 1}


def test_a_member_of_the_coco_zip_is_chosen(tmp_path, encode, coco):
    files = {"annotations/captions_train.json": coco, "annotations/captions_val.json": "{}"}
    source = kit.write(tmp_path / "a.zip", kit.zip_bytes(files))
    with pytest.raises(UsageError, match="captions_train.json, .*captions_val.json; .*source.coco.member"):
        encode(source)
    assert len(kit.captions(encode(source, ON_LOOPBACK | {"source.coco.member": "captions_train.json"}))) == 5


@pytest.mark.parametrize("spelling", ["{}", "{:.1f}", "{:.1E}", "{:.18e}"])
def test_a_missing_label_renumbers_nothing(offer, encode, spelling):
    labels = [spelling.format(0), spelling.format(10), "NA", spelling.format(2)]
    table = "file_name,label\n" + "".join(f"{n}.jpg,{label}\n" for n, label in enumerate(labels))
    out = encode(offer({f"{n}.jpg": IMAGE for n in range(4)} | {"metadata.csv": table}), NO_VAE)
    assert [sample["cls"] for sample in kit.samples(out)] == [0, 10, -1, 2]


def test_a_folder_inside_another_source_is_refused(tmp_path, encode):
    folder = kit.write_files(tmp_path / "in", {"cat/a.jpg": IMAGE})
    with pytest.raises(UsageError, match="count twice"):
        encode([folder, folder / "cat"])


def test_an_empty_first_caption_does_not_cost_the_others(tmp_path, encode, coco):
    source = kit.write(tmp_path / "captions.json", coco.replace('"4a"', '""'))
    assert (
        kit.captions(encode(source, ON_LOOPBACK | {"source.coco.captions": "all", "filter.need_caption": True}))[0]
        == "4b"
    )


@pytest.mark.parametrize("other", ["data/train.parquet", "more.zip", "more.tar"])
def test_a_stray_image_hides_no_archive(tmp_path, encode, other):
    with pytest.raises(UsageError, match=f"--kind {other.rpartition('.')[2]} or --kind folder"):
        encode(kit.write_files(tmp_path / "in", {"teaser.jpg": IMAGE, other: b""}))


def test_tars_hide_no_parquet_file_but_their_own(tmp_path, encode):
    folder = kit.write_files(kit.write_tars(tmp_path / "in", 1, 2), {"000.parquet": b""})
    assert len(kit.samples(encode(folder, NO_VAE))) == 2
    with pytest.raises(UsageError, match="--kind tar or --kind parquet"):
        encode(kit.write_files(folder, {"more.parquet": b""}))


def test_files_that_are_not_read_are_pointed_out(offer, encode, capfd):
    encode(offer({"a.jpg": IMAGE, "b.cr2": b"raw", "c.cr2": b"raw", "README.md": "about"}), NO_VAE)
    assert "also holds 2 .cr2, which" in capfd.readouterr().err


def test_a_file_edited_during_the_job_is_not_cut_to_its_old_size(tmp_path, encode, monkeypatch):
    from wdsprep.run import first_look

    folder = kit.write_files(tmp_path / "in", {"a.jpg": IMAGE, "a.txt": "old"})
    with monkeypatch.context() as patch:
        patch.setattr(first_look, "store_empty_caption", lambda *_: kit.write(folder / "a.txt", "a new caption"))
        out = encode(folder, NO_VAE, complete=False, accept_damaged=True)
    assert kit.captions(encode(folder, NO_VAE, out)) == ["a new caption"]


def test_none_is_a_class_among_names(offer, encode):
    table = "file_name,label\n0.jpg,mild\n1.jpg,none\n2.jpg,NA\n0.jpg,none\n"
    out = encode(offer({f"{n}.jpg": IMAGE for n in range(3)} | {"metadata.csv": table}), NO_VAE)
    assert [sample["cls"] for sample in kit.samples(out)] == [0, 1, 1, -1]


def test_captions_that_start_late_or_lie_deep_in_a_table(offer, encode):
    rows = [{"file_name": f"gone{n}.jpg"} for n in range(1000)]
    rows += [{"file_name": "a.jpg", "text": "late", "llm": {"short": "deep"}, "score": float("nan")}]
    source = offer({"a.jpg": IMAGE, "metadata.jsonl": "\n".join(map(json.dumps, rows))})
    fields = NO_VAE | {"limits.skipped": 1, "filter.where": "score == null"}
    assert kit.captions(encode(source, fields)) == ["late"]
    (sample,) = kit.samples(encode(source, fields | {"source.caption": "llm.short"}))
    assert (sample["txt"], json.loads(sample["json"]["meta"])["score"]) == ("deep", None)


def test_classes_of_several_folders_are_ranked_together(tmp_path, encode):
    first = kit.write_files(tmp_path / "a", {"cat/1.jpg": IMAGE, "dog/1.jpg": IMAGE})
    second = kit.write_files(tmp_path / "b", {"ant/1.jpg": IMAGE, "dog/1.jpg": IMAGE})
    assert [sample["cls"] for sample in kit.samples(encode([first, second], NO_VAE))] == [1, 2, 0, 2]


def test_embedded_images_win_over_a_url_column(tmp_path, encode, site):
    columns = {"photo": [{"bytes": IMAGE, "path": "a.jpg"}], "url": [f"{site.url}/gone.jpg"]}
    assert len(kit.samples(encode(kit.write(tmp_path / "a.parquet", kit.parquet_bytes(columns)), NO_VAE))) == 1
    assert site.log == []


def test_the_coco_zip_finds_the_images_beside_it(tmp_path, encode, site, coco):
    source = kit.write(tmp_path / "annotations.zip", kit.zip_bytes({"annotations/captions_val2017.json": coco}))
    kit.write_files(tmp_path / "val2017", {f"{n}.jpg": IMAGE for n in range(6)})
    assert len(kit.captions(encode(source, NO_VAE))) == 5
    assert site.log == []


def test_a_zips_names_in_a_code_page_never_become_classes_by_guess(tmp_path, encode):
    data = kit.zip_bytes({"AA/a.jpg": IMAGE, "BB/b.jpg": IMAGE})
    source = kit.write(
        tmp_path / "a.zip", data.replace(b"AA/", "猫/".encode("gbk")).replace(b"BB/", "狗/".encode("gbk"))
    )
    with pytest.raises(UsageError, match="source.encoding"):
        encode(source, NO_VAE)
    assert kit.manifest(encode(source, NO_VAE | {"source.encoding": "gbk"}))["classes"] == ["狗", "猫"]
