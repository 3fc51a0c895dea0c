"""Makes a batch of a decoded group: the members that need no model, and the device's inputs."""

import dataclasses
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from wdsprep.dataset.codecs.arrays import as_members, to_npy
from wdsprep.dataset.codecs.members import encode_image, encode_label
from wdsprep.dataset.columns import CAPTION, REPEATS, TIME_STRIDE, Column, Role
from wdsprep.dataset.corrections import CORRECTED, CORRECTS
from wdsprep.dataset.identity import VIEW_HASHES
from wdsprep.encoders.base import Encoder, Rows
from wdsprep.media.images.spec import pixels_tensor
from wdsprep.media.images.weights import as_weights
from wdsprep.pipeline.stages.cuts import recorded_geometry
from wdsprep.pipeline.stages.files import Footage
from wdsprep.pipeline.stages.generated import REPLACED, generated_members
from wdsprep.pipeline.stages.items import AHEAD_MS, FOOTAGE_MS, REPEATED_FRAMES, Group, Selected, pixels_name
from wdsprep.pipeline.work import Work, describe_sample
from wdsprep.records import CLIP, MAIN, Batch, Part, Task, Unit
from wdsprep.storage.addresses import without_credentials
from wdsprep.storage.liveness import beat
from wdsprep.text import storable


def _view_hashes(item: Selected, work: Work) -> dict[str, str]:
    """Those of the views' own files. A prepared dataset's sample keeps the ones whose files are not read again."""
    earlier = item.sample.earlier
    hashes = dict(earlier.record.get(VIEW_HASHES, {})) if earlier else {}
    for view in work.views:
        if view.image != MAIN and not (earlier and view.name in earlier.crops):
            cut = item.cuts.get(view.name)
            hashes[view.name] = cut.file.sha256 if cut and cut.image != MAIN else ""
    return {view: sha256 for view, sha256 in hashes.items() if view in work.recipe.views}


def record_of(item: Selected, unit: Unit, work: Work) -> bytes:
    sample, geometry = item.sample, {}
    if not work.keeps_the_cut:
        geometry = recorded_geometry(sample, item.cuts[MAIN].file.size, item.cuts[MAIN].crop, work)
        geometry |= {CLIP: dataclasses.asdict(item.clip)} if item.clip else {}
    url, meta = (without_credentials(storable(text)) for text in (sample.url, sample.meta))
    if sample.earlier:
        record = {**sample.earlier.record, **geometry, "url": url, "meta": meta, "finding": sample.earlier.finding}
        if sample.caption().strip() != sample.earlier.fields.get(CAPTION.name, "").strip():
            record.pop("source_captions", None)  # they are those of a caption that has been replaced
            record.pop(REPLACED, None)
            if work.recipe.source.caption:  # another field has taken the place of the corrected one
                record.pop(CORRECTS, None)
    else:
        origin = {"source": unit.source, "source_key": storable(sample.key), "url": url, "sha256": item.naming.sha256}
        record = origin | geometry | {"meta": meta} | ({"repeat": item.naming.repeat} if item.naming.repeat else {})
        if sample.repeats != 1:
            record[REPEATS] = sample.repeats
    record.pop(VIEW_HASHES, None)
    if hashes := _view_hashes(item, work):
        record[VIEW_HASHES] = hashes
    if item.source_captions is not None:
        record["source_captions"] = item.source_captions
    if item.stand_in.replaced:
        record[REPLACED] = item.stand_in.replaced
    if item.corrects:
        record[CORRECTS] = item.corrects
    return json.dumps(record).encode()


def _plain_members(column: Column, group: Group, unit: Unit, work: Work) -> list[bytes]:
    """A column that no encoder makes."""
    samples, pixels = [item.sample for item in group.samples], pixels_tensor(column.view or MAIN)
    match column.role:
        case Role.IMAGE:
            return [encode_image(image, column.member) for image in group.pixels[pixels]]
        case Role.WEIGHTS:
            strides = column.settings["stride"], column.settings.get(TIME_STRIDE, 1)
            return [to_npy(as_weights(mask, *strides)) for mask in group.pixels[pixels]]
        case Role.CAPTION:
            return [sample.caption(column.caption or 0).encode() for sample in samples]
        case Role.LABEL:
            return [encode_label(work.label_of(sample)) for sample in samples]
        case Role.MEASURES:
            return [json.dumps(item.measures).encode() for item in group.samples]
        case _:
            return [record_of(item, unit, work) for item in group.samples]


def _gaps(group: Group, work: Work) -> Counter[str]:
    """Counts the samples that lack what is stored, and those that have what is not."""
    count, source, notes = len(group.samples), work.recipe.source, Counter[str]()
    captioned = sum(any(item.sample.captions) for item in group.samples)
    labelled = sum(item.sample.label is not None for item in group.samples)
    notes.update(f"{view}_{cut.note}" for item in group.samples for view, cut in item.cuts.items() if cut.note)
    if work.recipe.video:
        mains = [item.cuts[MAIN].file for item in group.samples if not item.sample.earlier]
        notes[REPEATED_FRAMES] = sum(isinstance(main, Footage) and main.taken.repeated > 0 for main in mains)
        notes[FOOTAGE_MS] = round(1000 * sum(item.footage for item in group.samples)) if work.is_a_look else 0
        notes[AHEAD_MS] = round(1000 * group.samples[-1].ahead) if work.is_a_look else 0
    if work.stores(Role.CAPTION):
        notes["empty_captions"] = count - captioned
        notes[CORRECTED] = sum(bool(item.corrects) for item in group.samples)
        for number in range(source.caption_count) if source.captions or source.tags else ():
            notes[f"{CAPTION.of_caption(number).member}_missing"] = sum(
                not x.sample.caption(number) for x in group.samples
            )
    elif source.store_captions is None:
        notes["unstored_captions"] = captioned
    if work.stores(Role.LABEL):
        notes["missing_labels"] = count - labelled
    elif source.store_labels is None:
        notes["unstored_labels"] = labelled
    return notes


def _rows_for(encoder: Encoder, group: Group, unit: Unit, work: Work) -> Rows:
    (width, height, *_), images = group.samples[0].sizes[0], list[np.ndarray]()
    if encoder.view and not encoder.sees_whole_pictures:
        (width, height), images = group.samples[0].cuts[encoder.view.name].crop.size, group.pixels[encoder.view.tensor]
    captions = [[item.sample.caption(n) for item in group.samples] for n in range(work.recipe.source.caption_count)]
    present = [view for view in encoder.views if view.name in group.samples[0].cuts]
    return Rows(
        size=(width, height),
        captions=captions[0],
        further_captions=captions[1:],
        seeds=[item.naming.seed for item in group.samples],
        images=images,
        pictures={view.name: group.pixels[pixels_name(view, encoder)] for view in present},
        names=[describe_sample(item.sample, unit) for item in group.samples],
        frames=len(images[0]) if images and encoder.view and encoder.view.has_time else 1,
    )


def _spared(reused: frozenset[str], work: Work) -> dict[str, list[int]]:
    """By encoder: the captions on which it need not run. One that runs once for a sample has only the first."""
    in_turns = {encoder.name for encoder in work.encoders if encoder.of_one_caption is not encoder}
    turns = defaultdict[str, dict[int, bool]](dict)
    for column in work.columns if reused else ():
        if column.encoder:
            own, number = turns[column.encoder], (column.caption or 0) if column.encoder in in_turns else 0
            own[number] = own.get(number, True) and column.member in reused
    return {name: [number for number, is_spared in own.items() if is_spared] for name, own in turns.items()}


def _notes_of_spared(spared: Mapping[str, Sequence[int]], group: Group, unit: Unit, work: Work) -> Counter[str]:
    """A caption that was cut still counts, although it is not encoded again."""
    notes, running = Counter[str](), work.without(group.reused).encoders
    for encoder in work.encoders:
        if not encoder.view and encoder not in running:
            notes.update(encoder.prepare(_rows_for(encoder, group, unit, work)).notes)
        for number in spared.get(encoder.name, ()):
            notes.update(encoder.of_one_caption.count_unencoded([x.sample.caption(number) for x in group.samples]))
    return notes


def _stacked(pixels: Sequence[np.ndarray]) -> np.ndarray:
    """A large clip is a batch of its own, and is not copied again."""
    is_a_lone_clip = len(pixels) == 1 and pixels[0].ndim == 4 and len(pixels[0]) > 1
    return pixels[0][None] if is_a_lone_clip else np.stack(pixels)


def _batch(group: Group, unit: Unit, work: Work) -> Batch:
    spared = _spared(group.reused, work)
    notes, work = _gaps(group, work) + _notes_of_spared(spared, group, unit, work), work.without(group.reused)
    absent = {view.name for view in work.views} - group.samples[0].cuts.keys()
    plain = [column for column in work.columns if not column.encoder and column.view not in absent]
    members = {column.member: _plain_members(column, group, unit, work) for column in plain}
    members |= {column.member: [b""] * len(group.samples) for column in work.columns if column.view in absent}
    tensors: dict[str, np.ndarray] = {}
    if work.captioners:
        texts, counts = generated_members(group.samples, work)
        members, notes = members | texts, notes + counts
    for encoder in work.encoders:
        if encoder.view and encoder.view.name in absent:
            continue
        if encoder.view and not encoder.sees_whole_pictures and encoder.view.tensor not in tensors:
            tensors[encoder.view.tensor] = _stacked(group.pixels[encoder.view.tensor])
        inputs = encoder.prepare(_rows_for(encoder, group, unit, work))
        tensors |= inputs.tensors
        members |= as_members(inputs.arrays)
        notes.update(inputs.notes)
    members |= {member: [item.reused[member] for item in group.samples] for member in group.reused}
    keys, size = [item.naming.key for item in group.samples], group.samples[0].sizes[0]
    part = Part([(item.position, item.number) for item in group.samples], spared, group.is_continued)
    return Batch(unit.index, size, keys, members, tensors, group.skips, dict(+notes), group.progress, part)


def _try_each_alone(group: Group, unit: Unit, work: Work) -> None:
    """If one sample crashes an encoder's preparation, such as a tokenizer, this shows which."""
    for number, item in enumerate(group.samples):
        pixels = {name: [images[number]] for name, images in group.pixels.items()}
        with work.handling(item.position):
            _batch(Group([item], [], group.progress, pixels), unit, work)
        beat()


def prepare(groups: Iterable[Group], task: Task, work: Work) -> Iterator[Batch]:
    for group in groups:
        if task.careful:
            _try_each_alone(group, task.unit, work)
        if group.samples:
            yield _batch(group, task.unit, work)
        else:
            part = Part(is_continued=group.is_continued)
            yield Batch(task.unit.index, skips=group.skips, progress=group.progress, part=part)
