"""A feature is a new file and a line in a registry. These tests add them to a copy of the package."""

import shutil
import subprocess
import sys

import kit
import numpy as np
import pytest

import wdsprep
from wdsprep.media.images.spec import View
from wdsprep.recipe import EncoderEntry, Recipe

SOURCE = '''
"""A text file with a grey level on each line."""
import functools, io
from PIL import Image
from wdsprep.records import MAIN, Sample, SampleFile, Unit
from wdsprep.sources.base import Source
from wdsprep.storage.files import File

def draw(level):
    Image.new("L", (16, 16), level).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()

class Greys(Source[File]):
    access_type = File

    def list_units(self, found, context, listing):
        listing.units.append(Unit("greys", found.name, found.version, access=found))

    def read(self, unit, access, context):
        with access.open() as file:
            for level in map(int, file):
                picture = SampleFile(functools.partial(draw, level))
                yield Sample(key=str(level), images={MAIN: picture}, captions=[f"grey {level}"])
'''
ENCODER = '''
"""Each image's mean brightness."""
from wdsprep.encoders.base import Encoder, EncoderSpec, flips
from wdsprep.dataset.columns import Role

class BrightnessSpec(EncoderSpec):
    gain: float = 1

    def bind(self, name, view, pinned=None):
        return Brightness(name, self, view)

class Brightness(Encoder):
    def __init__(self, name, spec, view):
        self.name, self.section, self.spec, self.view = name, f"brightness.{name}", spec, view
        self.model = {"model": "brightness", "revision": "1"}

    def columns(self):
        return self.with_mirrors([self.column(self.name, Role.OUTPUT, "float32", (3,))])

    def load(self, device, dtype):
        return lambda pixels: self.spec.gain * pixels.float().mean((1, 2))

    def encode(self, net, tensors):
        return {self.name + suffix: net(pixels) for suffix, pixels in flips(self.view, tensors[self.view.tensor])}
'''
EXPORT = '''
"""The captions as lines of text."""
from wdsprep.export.feed import Export

def lines(feed):
    column = feed.need("txt", "source.store_captions=true")

    def write(folder):
        (folder / "captions.txt").write_bytes(b"\\n".join(text for _, (text,) in feed.reader.scan([column])))

    return Export(["captions.txt"], write)
'''
ADDITIONS = [  # the new file and its code; the registry, the line that opens it, and the new line
    ("sources/greys.py", SOURCE, "sources/kinds.py", "KINDS = {",
     '"greys": Kind("wdsprep.sources.greys:Greys", (".greys",)),'),
    ("encoders/bright.py", ENCODER, "encoders/__init__.py", "SECTIONS = {",
     '"brightness": "wdsprep.encoders.bright:BrightnessSpec",'),
    ("export/lines.py", EXPORT, "export/__init__.py", "FORMATS = {", '"lines": "wdsprep.export.lines:lines",'),
]  # fmt: skip


def test_a_source_an_encoder_and_an_export(tmp_path, monkeypatch):
    package = shutil.copytree(kit.ROOT / "wdsprep", tmp_path / "wdsprep")
    for file, code, registry, opening, line in ADDITIONS:
        kit.write(package / file, code)
        kit.write(package / registry, (package / registry).read_text().replace(opening, f"{opening}\n    {line}"))
    monkeypatch.chdir(tmp_path)
    kit.write_files(tmp_path / "in", {"a.greys": "10\n20\n", "b.greys": "30\n"})

    flags = "--vae", "none", "--size", 16, "--set", "brightness.light.gain=2", "--precision", "fp32"
    kit.finish(kit.start("in/*.greys", "--out", "out", *flags, launcher=kit.ranks(2)))
    assert kit.stack("out", "light").tolist() == [[20] * 3, [40] * 3, [60] * 3]
    for command in ("verify out --deep", "export out --format lines --out exported"):
        subprocess.run([sys.executable, "-m", "wdsprep", *command.split()], check=True)
    assert (tmp_path / "exported/captions.txt").read_text() == "grey 10\ngrey 20\ngrey 30"


def test_a_second_view_needs_only_the_recipe_to_name_it(tmp_path, encode, cli, monkeypatch):
    source, fields = kit.write_tars(tmp_path / "in", 2, 3), {"vae.latent": "mean", "image.flip": True}
    alone = {size: encode(source, fields | {"image.size": size}) for size in (32, 16)}
    views, entries = Recipe.all_views, Recipe.encoder_entries

    def with_small_view(recipe):
        return views(recipe) | {"small": View("small", "image", recipe.image.model_copy(update={"size": (16, 16)}))}

    monkeypatch.setattr(Recipe, "all_views", with_small_view)
    monkeypatch.setattr(
        Recipe, "encoder_entries", lambda x: [*entries(x), EncoderEntry("small_latent", "vae", x.vae, "small")]
    )
    out = encode(source, fields)
    np.testing.assert_array_equal(kit.stack(out), kit.stack(alone[32]))
    (batch,) = wdsprep.Loader(out, 6, shuffle=False, flip=True)
    (expected,) = wdsprep.Loader(alone[16], 6, shuffle=False, flip=True)
    np.testing.assert_array_equal(batch["small_latent"], expected["latent"])
    cli("verify", out, "--deep")


def test_a_second_view_has_its_own_noise_and_is_copied_like_the_first(tmp_path, encode, monkeypatch):
    views, entries = Recipe.all_views, Recipe.encoder_entries
    monkeypatch.setattr(Recipe, "all_views", lambda x: views(x) | {"twin": View("twin", "image", x.image)})
    monkeypatch.setattr(Recipe, "encoder_entries", lambda x: [*entries(x), EncoderEntry("twin", "vae", x.vae, "twin")])
    out = encode(kit.write_tars(tmp_path / "in", 1, 2))
    sample = wdsprep.Dataset(out)[0]
    assert (sample["twin"] != sample["latent"]).float().mean() > 0.9
    assert wdsprep.prepare(out, tmp_path / "copy", quiet=True).complete
    np.testing.assert_array_equal(wdsprep.Dataset(tmp_path / "copy")[0]["twin"], sample["twin"])


@pytest.mark.parametrize("kind", ["tar", "folder", "zip"])
def test_a_units_access_reaches_another_rank_whatever_its_name(tmp_path, kind):
    import json

    from wdsprep import sources
    from wdsprep.run.coordination.posting import post_unit, posted_unit
    from wdsprep.sources.base import Context, Listing

    path, files = tmp_path / "caf\udce9", kit.pairs([0])
    contents = {"tar": kit.tar_bytes(files), "zip": kit.zip_bytes(files)}
    kit.write(path, contents[kind]) if kind in contents else kit.write_files(path, files)
    sources.list_units([str(path)], Context(Recipe().source, Recipe().limits), listing := Listing(print))
    (unit,) = listing.units
    assert posted_unit(json.loads(json.dumps(post_unit(unit)))).access == unit.access
