"""What is said of captions that were cut. The example is looked up each time, so no note keeps a sample's words."""

import itertools
import textwrap
from collections.abc import Collection, Iterable

from wdsprep.dataset.manifest import Manifest
from wdsprep.jobs.receipts import Receipt
from wdsprep.storage.addresses import without_credentials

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


def describe_cuts(manifest: Manifest, example: str) -> list[str]:
    lines = []
    for note, count in ((note, count) for note, count in manifest.notes.items() if note.endswith(CUT)):
        model, limit = _model_and_limit(manifest, note.removesuffix(CUT))
        who = "1 sample had its" if count == 1 else f"{count:,} samples had their"
        lines.append(f"{who} caption cut for {model}{f', which takes {limit:,} tokens' if limit else ''}.")
    if lines and example:
        lines[-1] += f" One of the longest is that of {example}"
    return lines


def _longest_caption(location: str, manifest: Manifest, units: Collection[int]) -> str:
    """Among the shards of these units and some others, which are all of a small dataset."""
    from wdsprep.dataset.opening import open_uncached
    from wdsprep.dataset.reader import Reader
    from wdsprep.dataset.sampling import some_shards
    from wdsprep.dataset.table import longest_caption

    reader = Reader(open_uncached(location, 1), manifest, is_finished=False)
    shards = {*some_shards(reader), *(number for number, entry in enumerate(reader.shards) if entry.unit in units)}
    found = (longest_caption(reader.shard(number)) for number in sorted(shards))
    name, caption = max(found, key=lambda own: len(own[1].encode()), default=("", ""))
    shown = textwrap.wrap(" ".join(caption.split()), _SHOWN_LETTERS)
    return f'{without_credentials(name)}: "{shown[0]}{"..." * (len(shown) > 1)}"' if shown else ""


def cut_example(location: str, manifest: Manifest, receipts: Iterable[Receipt | None] = ()) -> str:
    """Empty if nothing was cut. Receipts are taken until one tells of a cut, whose unit is then looked at too."""
    if not any(note.endswith(CUT) for note in manifest.notes):
        return ""
    units = (x.unit for x in receipts if x and any(note.endswith(CUT) for note in x.notes))
    try:
        return _longest_caption(location, manifest, list(itertools.islice(units, 1)))
    except OSError:  # a change has begun since, or a file is damaged
        return ""
