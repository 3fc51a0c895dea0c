"""`wdsprep download`."""

import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Annotated

from typer import Argument, Option

from wdsprep.commands import flags
from wdsprep.errors import SourceError, UsageError, blame_for, describe


def download(
    lists: Annotated[list[str], Argument(metavar="LIST...", help="Tables or text files of image URLs.")],
    out: Annotated[str, Option(metavar="RAW", help="Where the tars go. Give it to `encode` as --raw.")],
    recipe: flags.Recipe = None,
    assignments: flags.Assignments = None,
    url_col: flags.UrlColumn = None,
    caption_col: flags.CaptionColumn = None,
    rows: flags.Rows = None,
    part: flags.Part = None,
    accept_damaged: flags.AcceptDamaged = False,
    workers: Annotated[int | None, Option(metavar="N", min=1, help="Units to download at once.")] = None,
) -> int:
    """Download the images of URL lists as tars, without encoding them. Run it again to resume."""
    from wdsprep.jobs.console import Console
    from wdsprep.processes import usable_cores
    from wdsprep.recipe.loading import load_recipe
    from wdsprep.records import Failure
    from wdsprep.run.reporting.summary import describe_counts, describe_failures
    from wdsprep.sources import fetch_unit, list_units
    from wdsprep.sources.base import Context, Damage, Listing

    short = {"source.kind": "urls", "source.url": url_col, "source.caption": caption_col, "source.rows": rows}
    resolved, console = load_recipe(recipe, flags.recipe_changes(short, assignments)), Console()
    damage = Damage.ACCEPTED if accept_damaged else Damage.REFUSED
    context = Context(resolved.source, resolved.limits, raw=out, damage=damage, colors=resolved.image)
    listing = Listing(console.warn)
    list_units(lists, context, listing)
    index, count = flags.parse_part(part) or (0, 1)
    units = listing.units[index::count][int(os.environ.get("RANK", 0)) :: int(os.environ.get("WORLD_SIZE", 1))]
    images, skipped, failures = 0, Counter[str](), {}
    pool = ThreadPoolExecutor(workers or usable_cores())
    try:
        calls = {pool.submit(fetch_unit, unit, context): unit for unit in units}
        for number, call in enumerate(as_completed(calls), 1):
            try:
                images += call.result().images
                skipped.update(reason for reason, _ in call.result().failures.values())
            except (SourceError, OSError) as error:
                failures[calls[call].label] = Failure(blame_for(error), describe(error))
            console.note(f"{number:,}/{len(units):,} units, {images:,} images, {skipped.total():,} failed")
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    if units and not images and not failures:
        raise UsageError(f"no image was downloaded ({describe_counts(skipped)}); the reasons are in {out}/*.json")
    state = "Incomplete" if failures else "Complete"
    console.say(f"{state}: {images:,} images in {out}.")
    if skipped:
        console.say(f"Not downloaded: {describe_counts(skipped)}. Each is listed in the JSON beside its tar.")
    if failures:
        console.say("\n".join(describe_failures(failures, len(failures))))
    return 1 if failures else 0
