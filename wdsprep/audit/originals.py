"""Finds the image files that a few stored samples were made from. It downloads nothing."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

from wdsprep.audit.state import State
from wdsprep.dataset import layout
from wdsprep.deriving.parents import parent_at
from wdsprep.deriving.pictures import Pictures
from wdsprep.deriving.samples import Describer
from wdsprep.deriving.wanted import Wanted
from wdsprep.errors import Rejected, UsageError
from wdsprep.media.images.decode import Decoded, decode_whole, pillow_settings, read_header
from wdsprep.records import MAIN, Sample, Skip
from wdsprep.run.options import Options
from wdsprep.run.site import Site
from wdsprep.sources.looking import look

Place = tuple[int, int]  # a sample's shard and row

_INDEX = "wanted.sqlite"


def find_originals(state: State, places: Sequence[Place], options: Options) -> Iterator[tuple[str, Decoded]]:
    """Each sample's key and whole image. `options.source` and `options.raw` say where the sources are now."""
    if not state.plan:
        raise UsageError(f"{state.reader.url} has no {layout.STATE} folder, which says where its images are")
    recipe, describer = state.plan.recipe, Describer(state.manifest, 0)
    samples = [describer.describe(*state.reader.read(*place, describer.names)) for place in places]
    files: dict[str, bytes] = {}

    def collect(items: Iterator[Sample | Skip]) -> None:
        for sample in items:
            if isinstance(sample, Sample) and sample.earlier:
                files.setdefault(sample.earlier.tag, sample.images[MAIN]())
            if len(files) == len(samples):
                return

    real_site = Site.at(state.ledger.folder, recipe, dataclasses.replace(options, accept_damaged=True))
    with real_site.in_scratch(keep_downloads=True) as site:
        wanted = Wanted.build(site.ledger.folder, _INDEX, samples).sources()
        context = dataclasses.replace(site.context, wanted=site.ledger.folder.local_copy(_INDEX))
        pictures = Pictures([parent_at(state.location, state.manifest)], context)
        for unit in pictures.units(wanted, digest="", reads_view_files=False):
            if len(files) < len(samples):
                access = dataclasses.replace(unit.access, may_download=False)
                look(dataclasses.replace(unit, access=access), context, collect)
    for key, data in files.items():
        with contextlib.suppress(Rejected), pillow_settings():
            yield key, decode_whole(data, read_header(data, recipe.limits), recipe.image)
