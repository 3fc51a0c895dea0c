"""`wdsprep download`."""

from typing import Annotated

from typer import Argument, Option

from wdsprep.commands import flags
from wdsprep.commands.status import exit_status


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
    from wdsprep.processes import usable_cores
    from wdsprep.recipe.loading import load_recipe
    from wdsprep.run.download import download_lists
    from wdsprep.sources.base import Context, Damage

    short = {"source.kind": "urls", "source.url": url_col, "source.caption": caption_col, "source.rows": rows}
    resolved = load_recipe(recipe, flags.recipe_changes(short, assignments))
    damage = Damage.ACCEPTED if accept_damaged else Damage.REFUSED
    context = Context(resolved.source, resolved.limits, raw=out, damage=damage, colors=resolved.image)
    return exit_status(
        lambda: download_lists(lists, context, flags.parse_part(part), workers or usable_cores()).complete
    )
