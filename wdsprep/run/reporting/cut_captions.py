"""What is said of captions that were cut. The example is looked up each time, so no note keeps a sample's words."""

import contextlib
import textwrap
from collections.abc import Iterable

from wdsprep.dataset.manifest import Manifest
from wdsprep.jobs.receipts import Receipt

CUT = "_cut"  # the end of such a note's name
_SHOWN_LETTERS = 100


def _model_and_limit(manifest: Manifest, name: str) -> tuple[str, int | None]:
    """`name` is a text encoder of the recipe, or one of the pipeline's."""
    if name in manifest.models:
        limits = (x.settings.get("max_length") for x in manifest.columns.values() if x.encoder == name)
        return f"{name} ({manifest.models[name]['model']})", next(limits, None)
    pipeline = manifest.models.get("prompt")
    if not pipeline:
        return name, None
    return f"the {name} of {pipeline['model']}", pipeline.get("max_tokens", {}).get(name)


def describe_cuts(manifest: Manifest, note: str, example: str = "") -> str:
    model, limit = _model_and_limit(manifest, note.removesuffix(CUT))
    count, at = manifest.notes[note], f", which takes {limit:,} tokens" if limit else ""
    who = "1 sample had its" if count == 1 else f"{count:,} samples had their"
    return f"{who} caption cut for {model}{at}." + (example and f" One of the longest is that of {example}")


def _longest_caption(location: str, manifest: Manifest, unit: int) -> str:
    from wdsprep.dataset.field_columns import as_values
    from wdsprep.dataset.opening import open_uncached
    from wdsprep.dataset.reader import Reader
    from wdsprep.dataset.shard_fields import ShardFields
    from wdsprep.dataset.table import as_column, caption_names
    from wdsprep.storage.addresses import without_credentials

    reader, found = Reader(open_uncached(location, 1), manifest, is_finished=False), [(0, "", "")]
    for shard in (reader.shard(number) for number, entry in enumerate(reader.shards) if entry.unit == unit):
        fields, wanted = ShardFields(shard), ("key", "source_key", *caption_names(shard))
        rows = zip(*(as_values(as_column(fields.values(x), shard.record.samples)) for x in wanted), strict=True)
        found.append(max((len(text.encode()), name or key, text) for key, name, *texts in rows for text in texts))
    _, name, caption = max(found)
    shown = textwrap.wrap(" ".join(caption.split()), _SHOWN_LETTERS)
    return f'{without_credentials(name)}: "{shown[0]}{"..." * (len(shown) > 1)}"' if shown else ""


def cut_examples(location: str, manifest: Manifest, receipts: Iterable[Receipt | None]) -> dict[str, str]:
    """By note: the longest caption of the first unit that has it. No more receipts are taken than that needs."""
    lacking, examples = {note for note in manifest.notes if note.endswith(CUT)}, dict[str, str]()
    for receipt in filter(None, receipts if lacking else ()):
        if notes := lacking & receipt.notes.keys():
            with contextlib.suppress(OSError):  # a change has begun since, or a file is damaged
                examples |= dict.fromkeys(notes, _longest_caption(location, manifest, receipt.unit))
            if not (lacking := lacking - notes):
                break
    return examples
