"""What became of each of a source's files, for the first lines of a run."""

from collections import Counter
from collections.abc import Sequence

from wdsprep.records import Account, picture_name
from wdsprep.sources.arranging.pairing import SampleFiles
from wdsprep.sources.base import Context
from wdsprep.sources.finding.patterns import summarize
from wdsprep.sources.unread_videos import why_unread
from wdsprep.text import counted

_EXAMPLES = 3
_UNREAD_PICTURES = (
    ".cr2",
    ".cr3",
    ".nef",
    ".arw",
    ".dng",
    ".raf",
    ".orf",
    ".rw2",
    ".psd",
    ".svg",
    ".exr",
    ".tga",
    ".dcm",
)
_LEFT_OVER, _SAMPLE, _VIEW, _CAPTION, _METADATA, _TABLE = range(6)
_NOUNS = {_SAMPLE: "main picture", _VIEW: "view", _CAPTION: "caption file", _METADATA: "metadata file", _TABLE: "table"}


def account_for(
    groups: Sequence[SampleFiles], names: Sequence[str], tables: Sequence[str], context: Context
) -> Account:
    uses, spec = bytearray(len(names)), context.spec
    kinds = dict.fromkeys(("json", *spec.text_files), _METADATA) | dict.fromkeys(spec.caption_files, _CAPTION)
    kinds |= dict.fromkeys(map(picture_name, context.view_files), _VIEW)
    samples = [group for group in groups if not group.problem]
    for group in samples:
        for suffix, at in group.sidecars.items():
            uses[at] = uses[at] or kinds.get(suffix, _LEFT_OVER)
        uses[group.first] = _SAMPLE
    for at in (names.index(table) for table in tables if table in names):
        uses[at] = _TABLE
    left = [name for name, use in zip(names, uses, strict=True) if use == _LEFT_OVER] if _LEFT_OVER in uses else []
    counts = Counter({noun: uses.count(use) for use, noun in _NOUNS.items()})
    if context.video:
        videos = sum(use == _SAMPLE and context.is_video(name) for name, use in zip(names, uses, strict=True))
        counts = Counter({"video": videos}) + counts - Counter({_NOUNS[_SAMPLE]: videos})
    warnings = _warnings(left, context)
    if unread := why_unread([name for name in names if not context.ignores(name)] if spec.ignore else names, context):
        warnings.append(unread)
    return Account(len(samples), +counts, len(left), left[:_EXAMPLES], warnings=warnings)


def _warnings(left: Sequence[str], context: Context) -> list[str]:
    """Of files that were probably meant to be used, although no sample is the worse without them."""
    warnings = []
    if masks := [x for x in left if "mask" in x.lower() and context.is_media(x)]:
        warnings.append(
            f"{counted(len(masks), 'mask')} such as {masks[0]} will not be used. To store masks, add --set "
            "views.mask.file=PATTERN --set views.mask.store=weights. To take them for samples, add --set "
            "source.masks_are_samples=true"
        )
    if unknown := [x for x in left if x.lower().endswith(_UNREAD_PICTURES)]:
        warnings.append(f"the source also holds {summarize(unknown)}, which are not read as images; convert them")
    return warnings
