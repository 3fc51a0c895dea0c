"""One random set of pairs, masks and captions gives the same samples in each layout and container."""

import csv
import io
import json
import random

import kit
import marks
import pyarrow
import pytest
from PIL import Image

ROLES = ("target", "control", "second", "mask")
WORDS = ["a cat", "窓辺", 'say "hi"', "x, y", "{name}", "=1+1", "café", "two\nlines"]


def random_set(seed):
    """Every sample has a target and a control. The first also has a second control and a mask, as some others do."""
    draw, samples = random.Random(seed), []
    for number in range(draw.randint(3, 6)):
        name = draw.choice(["{}", "img_{}", "é {}", "v1.{}", "a-b-{}"]).format(number)
        roles = [role for role in ROLES if role in ROLES[:2] or not number or draw.random() < 0.5]
        pictures = {role: kit.picture(draw.randrange(10**6), (32, 32)) for role in roles}
        files = {role: kit.saved(picture, "PNG") for role, picture in pictures.items()}
        suffixes = {role: draw.choice(["png", "PNG", "webp", "jpg"]) for role in roles}  # content decides the format
        samples.append({"name": name, "text": f"{draw.choice(WORDS)} {number}", "files": files, "suffixes": suffixes})
    return samples


def by_names(patterns, caption, references=None):
    def write(samples):
        files = {caption.format(name=x["name"]): x["text"] for x in samples}
        for x in samples:
            for role, data in x["files"].items():
                files[f"{patterns[ROLES.index(role)].format(name=x['name'])}.{x['suffixes'][role]}"] = data
        return files, references or [f"{pattern}.*" for pattern in patterns], {}

    return write


def loose(samples):
    """Under names that say nothing, with each sample's paths."""
    files, paths = {}, []
    for x in samples:
        paths.append({})
        for role, data in x["files"].items():
            files[path := f"pool/{len(files)}.{x['suffixes'][role]}"] = data
            paths[-1][role] = path
    return files, paths


def as_csv(samples):
    (files, paths), text = loose(samples), io.StringIO()
    writer = csv.DictWriter(text, [*ROLES, "prompt"])
    writer.writeheader()
    writer.writerows(own | {"prompt": x["text"]} for own, x in zip(paths, samples, strict=True))
    return files | {"metadata.csv": text.getvalue()}, ROLES, {}


def as_lists(samples):
    files, paths = loose(samples)
    rows = [
        {"image": f"../{own['target']}", "edit_image": [f"../{own[r]}" for r in ROLES[1:3] if r in own]}
        | {"extra": {"mask": own.get("mask") and f"../{own['mask']}"}, "talk": [{"value": x["text"]}]}
        for own, x in zip(paths, samples, strict=True)
    ]
    references = "image", "{edit_image.0}", "edit_image.1", "extra.mask"
    return files | {"lists/all.json": json.dumps(rows)}, references, {"source.caption": "{talk.0.value}"}


LAYOUTS = {
    "suffixes": by_names([f"{{name}}.{role}" for role in ROLES], "{name}.txt", [f"{role}.png" for role in ROLES]),
    "endings": by_names([f"{{name}}_{role}" for role in ROLES], "{name}.txt", [f"_{role}.png" for role in ROLES]),
    "folders": by_names([f"{role}/{{name}}" for role in ROLES], "captions/{name}.txt", [f"{role}/" for role in ROLES]),
    "numbers": by_names(["out/{name}", "ctl/{name}_0", "ctl/{name}_1", "out/{name}-masklabel"], "out/{name}.txt"),
    "a folder each": by_names([f"{{name}}/{role}" for role in ROLES], "{name}/target.txt"),
    "csv": as_csv,
    "lists": as_lists,
}


def in_columns(folder, kind, samples):
    columns = {role: [x["files"].get(role) and {"bytes": x["files"][role]} for x in samples] for role in ROLES}
    columns["text"] = [x["text"] for x in samples]
    if kind == "parquet":
        return kit.write(folder / "in.parquet", kit.parquet_bytes(columns))
    table, sink = pyarrow.table(columns), io.BytesIO()
    with pyarrow.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return kit.write(folder / "in.arrow", sink.getvalue())


def pixels(data):
    return data and Image.open(io.BytesIO(data)).convert("RGB").tobytes()


def check(encode, source, samples, references, fields):
    fields = fields | {"vae": "none", "image.keep": "png", "source.image": references[0]}
    for role, file in zip(ROLES[1:], references[1:], strict=True):
        fields[f"views.{role}"] = {"file": file, "store": "pixels", "optional": role != "control"}
    members = ["png", *(f"{role}.png" for role in ROLES[1:])]
    found = [
        (x["txt"].decode(), *(pixels(x.get(name, b"")) for name in members))
        for x in kit.stored_members(encode(source, fields))
    ]
    assert sorted(found) == sorted((x["text"], *(pixels(x["files"].get(r, b"")) for r in ROLES)) for x in samples)


SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("layout", marks.slow_but_for(["suffixes", "folders", "csv"], LAYOUTS))
def test_loose_files(tmp_path, encode, layout, seed):
    samples = random_set(seed)
    files, references, fields = LAYOUTS[layout](samples)
    files = dict(random.Random(seed).sample(sorted(files.items()), len(files)) if seed % 2 else sorted(files.items()))
    for packing in ("folder", "zip", "tar", "tar.gz"):
        check(encode, kit.packed(tmp_path, packing, files), samples, references, fields)


@pytest.mark.parametrize("seed", SEEDS)
def test_columns_and_a_joined_table(tmp_path, encode, seed):
    samples = random_set(seed)
    for kind in ("parquet", "arrow"):
        check(encode, in_columns(tmp_path, kind, samples), samples, ROLES, {})
    files, _, _ = as_csv(samples)
    table = kit.write(tmp_path / "table.csv", files.pop("metadata.csv"))
    fields = {"join": {"table": str(table), "on": "key", "column": "target", "caption": "prompt"}}
    check(encode, kit.packed(tmp_path, "zip", files), samples, [None, *ROLES[1:]], fields)
