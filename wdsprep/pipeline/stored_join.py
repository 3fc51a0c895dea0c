"""Finds a stored sample's row in a joined table. `remix` and `encode` of a prepared dataset both go by this."""

from collections.abc import Mapping
from typing import Any

from wdsprep.dataset.fields import Fields, has_cell
from wdsprep.errors import Rejected
from wdsprep.records import Sample
from wdsprep.sources.base import Context
from wdsprep.sources.references import fields_in, template_fields
from wdsprep.sources.selection.join import Join
from wdsprep.sources.spans import with_spans

_ROUNDING = 0.002  # seconds by which a clip may lie outside the span that it was taken from


def _holds(span: Sample, first: float, last: float) -> bool:
    """A span that has been refused is known by the file that stands for its fault."""
    start, end = span.stretch
    return not span.images and start - _ROUNDING <= first and (end is None or last <= end + _ROUNDING)


def in_its_span(row: Sample, own: Mapping[str, Any], context: Context) -> Sample:
    """A stored clip's row may tell of all its video's spans, or be one of several. Raises Rejected.

    The result has the cells and the captions of the span that the clip lies in. `own` are the stored sample's fields.
    """
    video, spec, is_a_clip = context.video, context.spec, own.get("clip.start") is not None
    names = fields_in(video.span_references.values()) if video and is_a_clip else ()
    if not (video and any(has_cell(cells, name) for cells in (row.joined, row.fields) for name in names)):
        return row
    first = max(own["clip.start"], 0.0)  # a clip may begin half a frame before its video
    last = own["clip.start"] + (own["clip.frames"] - 1) / own["clip.fps"]
    spans = with_spans(row.replace(earlier=None, images={}), video, context)
    spans = [span for span in spans if _holds(span, first, last)]
    if not spans:
        raise Rejected("not_in_join", f"no span of its video holds its clip from {first:.2f} s")
    are_chosen = bool(context.joined_captions or spec.caption or spec.caption_names)  # else the stored ones stay
    used = {*row.joined, *set(template_fields(spec.caption_template)) - {"caption"}}.difference(names)
    told = [(are_chosen and span.captions, [span.joined.get(name) for name in used]) for span in spans]
    if any(one != told[0] for one in told):
        raise Rejected("ambiguous_join", f"several spans hold its clip from {first:.2f} s; join a table on its KEY")
    return row.replace(joined=spans[0].joined, captions=spans[0].captions if are_chosen else row.captions)


def _looked_up(
    join: Join, own: Mapping[str, Any], cells: Mapping[str, Any], first_key: str, context: Context
) -> Sample:
    sample = Sample(
        key=own["source_key"] or own["key"],
        url=own["url"] or "",
        fields=cells,
        earlier_keys=list(filter(None, (own["key"], first_key))),
        has_namesake="/" in own["source_key"],  # it may have one
    )
    return in_its_span(join.apply(sample, own["source"]), own, context)


def join_stored(join: Join, fields: Fields, first_key: str, context: Context) -> Sample:
    """A sample with only the row's cells and captions. Raises Rejected if the table has no row for it.

    `key` stands for its KEY, for its KEY before a merge and for its source key, in that order. Any other field means
    what it does in a condition, and else what the metadata says: a table may have been made from that, whose `sha256`
    is of the file before img2dataset resized it.
    """
    on = join.spec.on
    try:
        return _looked_up(join, fields.own, {**fields.metadata, on: fields.value(on)}, first_key, context)
    except Rejected:
        if on not in fields.own or on not in fields.metadata:
            raise
        return _looked_up(join, fields.own, fields.metadata, first_key, context)
