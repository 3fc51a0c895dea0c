"""The Markdown of a dataset card. All that comes from the manifest goes through `_quoted`, so it is never markup."""

import re
import string
from collections import Counter
from collections.abc import Iterable, Sequence

from wdsprep.dataset import layout
from wdsprep.dataset.codecs.state_types import is_packed
from wdsprep.dataset.columns import FRAME, TIME, TIME_STRIDE, Column, Role, with_role
from wdsprep.dataset.manifest import Manifest
from wdsprep.export.card_code import reading_code
from wdsprep.export.sides import Sides
from wdsprep.text import counted, human_bytes, printable

_MOST_LISTED = 50
_CONTENTS = {
    "sample": "one draw from the VAE's posterior",
    "mean": "the mean of the VAE's posterior",
    "moments": "the posterior's mean, followed on the channel axis by its standard deviation",
}
_INPUT_RANGES = {"signed": "[-1, 1]", "unit": "[0, 1]"}


def _quoted(value: object) -> str:
    """In a code font. Punctuation that might end a code span or a table's cell is written as HTML entities."""
    text = printable(str(value)).replace("\n", "\\n")
    if not text:
        return ""
    if re.fullmatch(r"[\w./:+,=?\[\]-]+( [\w./:+,=?\[\]-]+)*", text):
        return f"`{text}`"
    escaped = "".join(f"&#{ord(x)};" if x in string.punctuation else x for x in text)
    return f"<code>{escaped}</code>"


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (heads, ["---"] * len(heads), *rows))


def _introduction(sides: Sides) -> list[str]:
    paragraphs = [
        "# A dataset prepared with wdsprep",
        f"It holds {counted(sides.samples, 'sample')} in WebDataset shards. `{layout.MANIFEST}`, beside the shards, "
        "gives the whole recipe and each shard's checksum.",
    ]
    if sides.manifest.demonstration:
        paragraphs.append("**These latents come from a stand-in VAE with random weights. Do not train on them.**")
    return paragraphs


def _counts(sides: Sides) -> list[str]:
    rows, sizes = [], Counter[str]()
    for part in sides.parts:
        manifest = part.reader.manifest
        shards = f"{len(manifest.shards):,}"
        rows.append([_quoted(part.name), f"{manifest.samples:,}", shards, human_bytes(manifest.total_bytes)])
        sizes.update(manifest.buckets)
    by_size = [[_quoted(size), f"{count:,}"] for size, count in sizes.most_common(_MOST_LISTED)]
    paragraphs = [
        "## Samples",
        _table(["Split", "Samples", "Shards", "Size"], rows),
        _table([f"Image size, as width x height{' x frames' * bool(sides.manifest.video)}", "Samples"], by_size),
    ]
    if any(part.reader.manifest.has_repeats for part in sides.parts):
        paragraphs.append("Where a sample's `json` has `repeats`, an epoch is meant to show it so many times.")
    if len(sizes) > _MOST_LISTED:
        paragraphs.append(f"These are the commonest of {len(sizes):,} sizes.")
    return paragraphs


def _clips(sides: Sides) -> list[str]:
    video = sides.manifest.video
    if not video:
        return []
    clips = sum(part.reader.manifest.clips for part in sides.parts)
    rate = (
        "at its video's own rate" if video["fps"] in (None, "native") else f"at {_quoted(video['fps'])} frames a second"
    )
    return [
        "## Clips",
        f"This is a video dataset of {counted(clips, 'clip')} and {counted(sides.samples - clips, 'still')}, with no "
        f"audio. Each clip was taken {rate}. In its `json`, `clip` gives its `start` in seconds, its `frames`, its "
        "`fps` and the video's `source_fps`. The clips of one video have the same `source_key` and `sha256`. "
        "A still has no `clip`, and counts as one frame.",
    ]


def _column_notes(column: Column, sides: Sides) -> str:
    notes = []
    if column.view:
        notes.append(f"Of the view {_quoted(column.view)}.")
    if FRAME in column.settings:
        notes.append(f"Of a clip's {_quoted(column.settings[FRAME])} frame.")
    if TIME in column.axes:
        notes.append(
            f"Its time has one cell for the first frame, and one for each {_quoted(column.settings[TIME_STRIDE])} more."
        )
    if sides.may_lack(column):
        notes.append("Some samples may lack it.")
    if column.caption is not None:
        notes.append(f"Of caption {_quoted(column.caption)}.")
    if column.mirrors:
        notes.append(f"The same as {_quoted(column.mirrors)}, for the mirror image.")
    if column.range_of:
        notes.append(f"What the codes 0 and 255 of {_quoted(column.range_of)} stand for.")
    if is_packed(column):
        notes.append("It is stored packed, and the code below unpacks it.")
    if column.settings.get("padding") == "trim":
        notes.append("Stored without padding.")
    if column.role is Role.SCORE and "output" in column.settings:
        subject = (
            f"the class {_quoted(column.settings['label'])}" if "label" in column.settings else "the caption's fit"
        )
        notes.append(f"A model's {_quoted(column.settings['output'])} for {subject}.")
    if column.role is Role.GENERATED:
        notes.append("Model-labelled. It is empty where the model gave no usable answer.")
    if column.role is Role.LABEL:
        notes.append("It is -1 where a sample has no label.")
    return " ".join(notes)


def _shape(column: Column) -> str:
    if not column.is_array:
        return ""
    sides = [f"{axis}={side or '?'}" for axis, side in zip(column.axes, column.shape, strict=True)]
    return _quoted(f"[{', '.join(sides)}]")


def _column_row(x: Column, sides: Sides) -> list[str]:
    notes = _column_notes(x, sides)
    return [_quoted(x.member), x.role.value, _quoted(x.dtype), _shape(x), _quoted(x.encoder or ""), notes]


def _columns(sides: Sides) -> list[str]:
    manifest = sides.manifest
    rows = [_column_row(column, sides) for column in manifest.columns.values()]
    paragraphs = [
        "## Columns",
        _table(["Column", "Role", "Type", "Shape", "Encoder", "Notes"], rows),
        "A length of `?` differs from sample to sample.",
    ]
    if manifest.empty_caption:
        paragraphs.append(
            f"`{layout.EMPTY_CAPTION}` holds the empty caption's encodings, for classifier-free guidance."
        )
    return paragraphs


def _models(manifest: Manifest) -> list[str]:
    if not manifest.models:
        return []
    rows = [
        [_quoted(name), *(_quoted(record.get(key) or "") for key in ("model", "subfolder", "revision"))]
        for name, record in manifest.models.items()
    ]
    return ["## Models", _table(["Encoder", "Model", "Subfolder", "Revision"], rows)]


def _generated_captions(manifest: Manifest) -> list[str]:
    rows = []
    for column in with_role(manifest.columns.values(), Role.GENERATED):
        record = manifest.models.get(column.encoder or "", {})
        rows.append([_quoted(column.member), *(_quoted(record.get(key) or "") for key in ("model", "prompt"))])
    if not rows:
        return []
    return [
        "## Model-labelled captions",
        "These columns are model-labelled: a model wrote them from the pictures, and they may be wrong. "
        "A sample's caption in `txt`, and what is encoded from it, may be such a text too.",
        _table(["Column", "Model", "Prompt"], rows),
    ]


def _per_channel(values: Sequence[float]) -> str:
    if len(set(values)) == 1:
        return _quoted(values[0])
    return _quoted(list(values))


def _normalisation(manifest: Manifest) -> list[str]:
    rows = []
    for column in with_role(manifest.columns.values(), Role.LATENT):
        settings = column.settings
        content = _CONTENTS.get(settings["content"]) or _quoted(settings["content"])
        pixels = _INPUT_RANGES.get(settings["input_range"]) or settings["input_range"]
        shift, scale = (_per_channel(settings["normalization"][name]) for name in ("shift", "scale"))
        rows.append([_quoted(column.name), content, _quoted(pixels), shift, scale])
    if not rows:
        return []
    return [
        "## Normalisation",
        "For each channel, `stored = (raw - shift) * scale`, where `raw` is what the VAE gives and its decoder takes. "
        "A standard deviation is only scaled.",
        _table(["Column", "What it holds", "Range of the VAE's pixels", "Shift", "Scale"], rows),
    ]


def _classes(manifest: Manifest) -> list[str]:
    if not manifest.classes:
        return []
    rows = [[str(label), _quoted(name)] for label, name in enumerate(manifest.classes[:_MOST_LISTED])]
    paragraphs = ["## Classes", _table(["Label", "Class"], rows)]
    if len(manifest.classes) > _MOST_LISTED:
        paragraphs.append(f"`classes` in `{layout.MANIFEST}` names all {len(manifest.classes):,}.")
    return paragraphs


def _reading(sides: Sides) -> list[str]:
    return [
        "## Reading it",
        f"```python\n{reading_code(sides)}```",
        "Any WebDataset reader gets all columns from the shards too. "
        f"`wdsprep.Loader` takes the folder with `{layout.MANIFEST}`.",
    ]


def card_text(sides: Sides) -> str:
    manifest = sides.manifest
    paragraphs = [
        *_introduction(sides),
        *_reading(sides),
        *_counts(sides),
        *_clips(sides),
        *_columns(sides),
        *_models(manifest),
        *_generated_captions(manifest),
        *_normalisation(manifest),
        *_classes(manifest),
    ]
    return "\n\n".join(paragraphs) + "\n"
