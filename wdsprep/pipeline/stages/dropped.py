"""Keeps out the samples that `drop --list` has taken down, under whatever name they come."""

import contextlib

from wdsprep.dataset.takedowns import IN_DROP_LIST, any_file_named
from wdsprep.errors import Rejected
from wdsprep.pipeline.stages.items import Naming
from wdsprep.pipeline.work import Work
from wdsprep.records import Sample, Skip, Unit
from wdsprep.text import storable


def check_row(sample: Sample, unit: Unit, work: Work) -> None:
    """Before its picture is read or downloaded. Raises Rejected."""
    if takedowns := work.context.takedowns:
        name = any_file_named(f"{storable(unit.source)}/{storable(sample.key)}")
        if takedowns.has_row(sample.url, sample.fields) or takedowns.has(name):
            raise Rejected(IN_DROP_LIST, "")


def check_files(sample: Sample, naming: Naming, work: Work) -> Sample:
    """Reads the pictures of its views, which the sample then holds. Raises Rejected."""
    if not (takedowns := work.context.takedowns):
        return sample
    views = work.recipe.all_views()
    names = {views[view].image for view in work.recipe.file_views.pictures[1:]} & sample.images.keys()
    others = {name: sample.images[name].held() for name in names}
    hashes = [(sample.earlier.fields["sha256"] or "") if sample.earlier else naming.sha256]
    for file in others.values():
        with contextlib.suppress(Rejected):  # the view reports that
            hashes.append(file.sha256())
    if any(map(takedowns.has_file, hashes)):
        raise Rejected(IN_DROP_LIST, "")
    return sample.replace(images={**sample.images, **others})


def check_key(sample: Sample, naming: Naming, work: Work) -> None:
    """Raises Rejected. A stored sample's is not looked up, since in format 1 two datasets have the same KEYs."""
    if work.context.takedowns and not sample.earlier and work.context.takedowns.has(naming.key):
        raise Rejected(IN_DROP_LIST, "")


def nameless(skip: Skip, unit: Unit, work: Work) -> Skip:
    """The lists of skips must not bring back a name or a caption, also if there is another reason to skip it."""
    takedowns = work.context.takedowns
    if skip.reason == IN_DROP_LIST or takedowns.has_name(storable(unit.source), storable(skip.key)):
        return Skip("", skip.reason, "", skip.more)
    return Skip(skip.key, skip.reason, "", skip.more) if takedowns.is_named_in(skip.detail) else skip
