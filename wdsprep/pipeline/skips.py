"""When so many samples are skipped that the job must be broken, and what to say then."""

from collections.abc import Mapping

from wdsprep.dataset.takedowns import IN_DROP_LIST
from wdsprep.records import Skip
from wdsprep.sources.unread_videos import TO_ENCODE_VIDEOS

# The user asked for these, so even a high rate says little, as long as something is kept.
_SELECTION = frozenset(
    {"not_in_join", "not_in_table", "filtered", "too_small", "aspect_ratio", "no_caption", IN_DROP_LIST}
)
_FIXES = {
    "no_image": "If the images have an unusual suffix, name it with --set source.image=SUFFIX. If the samples are "
    f"videos, {TO_ENCODE_VIDEOS}",
    "bad_span": "Check video.start and video.end, which name fields with times in seconds or as H:MM:SS.fff",
    "thumbnail": "If those pictures are samples too, add --set source.samples=pictures",
    "nested_archive": "wdsprep reads a tar of plain tars only from a local disk, and uncompressed. Otherwise unpack "
    "the outer one, name its folder, and add --set source.class_folders=always if each inner one is a class",
    "no_view": "Check the view's `file`: a column, or a pattern such as 'control/{name}.*'",
    "outside_source": "To let a table name the files of another folder, add --set source.folders=FOLDER",
    "not_in_table": "To encode the pictures that the table does not name, add --set source.samples=pictures",
    "other_aspect": "Raise the view's `max_stretch` to resize its files. If it is no mask, you can also leave its "
    "`aligned` out",
    "too_short": "Allow shorter clips with --frames",
    "no_long_shot": "Allow shorter clips with --frames, or clips across scene cuts with --set video.cuts=ignore",
    "other_rate": "Save each control video at the rate of its main video",
    "not_a_number": "Check filter.where, and put text in quotes",
    "no_caption": "Say where the captions are with --caption-col",
    "not_in_join": "Check --join-on and --set join.column",
    "missing_field": "Check the field's name in filter.where, source.caption_template or a captioner's prompt",
}


def note_example(examples: dict[str, str], skip: Skip) -> None:
    """Keeps the first skip for each reason."""
    examples.setdefault(skip.reason, f"{skip.key}: {skip.detail}".rstrip(": ")[:300])


def is_hopeless(kept: int, skipped: Mapping[str, int], units: int, threshold: float) -> bool:
    """Whether so much has been skipped for one reason that the job must be broken."""
    if not skipped or threshold == 1:
        return False
    read, reason = kept + sum(skipped.values()), max(skipped, key=skipped.__getitem__)
    has_seen_several_units = read >= 100 and units >= 3
    if reason in _SELECTION:
        return not kept and (read >= 50_000 or has_seen_several_units)
    return skipped[reason] >= threshold * read and (read >= 1000 or has_seen_several_units)


def explain_skips(kept: int, skipped: Mapping[str, int], examples: Mapping[str, str], early: bool) -> str:
    """`early` says that not all sources have been read."""
    if not skipped:
        return "the sources hold no samples"
    read, reason = kept + sum(skipped.values()), max(skipped, key=skipped.__getitem__)
    example = f" (such as {examples[reason]})" if reason in examples else ""
    fix = _FIXES.get(reason, "Check the sources and the recipe's filters")
    if early:
        return (
            f"{skipped[reason]:,} of the first {read:,} samples are skipped as {reason}{example}. {fix}. "
            "To go on regardless, add --set limits.skipped=1"
        )
    return f"{skipped[reason]:,} of {read:,} samples are skipped as {reason}{example}. {fix}"
