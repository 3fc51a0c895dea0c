"""The answers that a dataset's shards hold already, so that none of them is generated again.

They are read from the indexes. So no tensor is fetched for them, and they outlast the damage of their shard.
"""

import contextlib
import dataclasses
from collections.abc import Collection

from wdsprep.captioning.store import Store
from wdsprep.dataset.columns import FAULT, INPUTS, Column
from wdsprep.dataset.field_columns import as_values
from wdsprep.dataset.fields import generated_fields
from wdsprep.dataset.files import DamagedFile
from wdsprep.dataset.opening import open_uncached
from wdsprep.dataset.reader import Reader
from wdsprep.dataset.shard_fields import ShardFields
from wdsprep.dataset.shard_reader import ShardReader
from wdsprep.dataset.table import as_column
from wdsprep.encoders.captioner.answers import Answer
from wdsprep.jobs.ledger import Ledger
from wdsprep.pipeline.work import Work
from wdsprep.plan.plan import Plan
from wdsprep.records import Sample, Unit
from wdsprep.storage import Folder


def _answers_in(shard: ShardReader) -> dict[str, dict[str, Answer]]:
    """By captioner and by identity. A sample with no text and no fault was never asked about: its picture was gone."""
    fields, answers = ShardFields(shard), {}
    for name, text in generated_fields(shard.columns.values()).items():
        columns = text, Column.note(name, FAULT), Column.note(name, INPUTS)
        values = (as_values(as_column(fields.stored(x.member), shard.record.samples)) for x in columns)
        rows = zip(shard.keys, *values, strict=True)
        answers[name] = {key + (inputs or ""): Answer(own, fault) for key, own, fault, inputs in rows if own or fault}
    return answers


def save_stored_answers(ledger: Ledger, stored: Plan | None, staying: Collection[int], answers: Folder) -> None:
    """Of the manifest's units that are not `staying`. Whatever is newer than the manifest is in the store already."""
    if not (stored and generated_fields(stored.columns) and (manifest := ledger.manifest())):
        return
    reader = Reader(open_uncached(ledger.folder.location(""), 1), manifest, is_finished=False)
    for number, shard in enumerate(manifest.shards):
        found = {}
        with contextlib.suppress(DamagedFile):
            found = {} if shard.unit in staying else _answers_in(reader.shard(number))
        for name in found.keys() & stored.recipe.captioners.keys():
            Store(answers, stored, name).save_of_a_shard(shard.digests, found[name])


def with_stored_answers(work: Work, reader: Reader, units: Collection[int]) -> Work:
    """For reading these finished units again, to compare them with what is stored."""
    if not work.captioners:
        return work
    shards = [_answers_in(reader.shard(number)) for number, shard in enumerate(reader.shards) if shard.unit in units]

    def recall(captioner: str, unit: Unit, sample: Sample, key: str, inputs: str) -> Answer | None:
        return next(filter(None, (answers[captioner].get(key + inputs) for answers in shards)), None)

    return dataclasses.replace(work, recall=recall)
