"""Where and how a job runs, which is the same on all its ranks."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass

from wdsprep.dataset import layout
from wdsprep.dataset.takedowns import Takedowns
from wdsprep.jobs.console import Console
from wdsprep.jobs.ledger import Ledger
from wdsprep.plan.plan import Plan
from wdsprep.recipe import Recipe
from wdsprep.run.options import Options
from wdsprep.sources.base import Context, Damage
from wdsprep.storage import Folder, LocalFolder


def for_recipe(context: Context, recipe: Recipe) -> Context:
    """With all of a recipe that a look at the sources or a stored plan may change."""
    captions = recipe.join.caption if recipe.join else ()
    return dataclasses.replace(
        context, spec=recipe.reading, view_files=recipe.view_files, video=recipe.video, joined_captions=captions
    )


@dataclass(frozen=True)
class Site:
    ledger: Ledger
    context: Context
    options: Options
    console: Console
    answers: Folder  # where the captioners' answers wait. For a scratch dataset, that is in the one which it is for.
    home: Folder  # the dataset's own, also while the ledger is a scratch one

    @classmethod
    def at(cls, out: Folder, recipe: Recipe, options: Options) -> "Site":
        damage = Damage.ACCEPTED_IF_LASTING if options.accept_damaged else Damage.REFUSED
        raw, console = options.raw or out.location(layout.RAW), Console(options.quiet)
        out.patience.warn = console.warn
        context = Context(recipe.reading, recipe.limits, out.url, raw, damage, options.update)
        context = dataclasses.replace(
            context, colors=recipe.image, is_joined=bool(recipe.join), missing=options.missing
        )
        context = for_recipe(context, recipe)
        return cls(Ledger(out), context, options, console, answers=out, home=out)

    def context_for(self, recipe: Recipe) -> Context:
        """A plan's recipe may say more than the call's: the controls that were found, or an earlier release's ways."""
        return for_recipe(self.context, recipe)

    def takedowns(self, plan: Plan) -> Takedowns:
        """Among stored samples, only a new view can show such a picture. They may be a copy that lacks its past."""
        return Takedowns.in_folder(self.home) if plan.is_derived else Takedowns.in_past(self.home, plan.past)

    @contextlib.contextmanager
    def in_scratch(self, keep_downloads: bool = False) -> Iterator["Site"]:
        """The same, but all that it writes goes to a temporary folder."""
        with tempfile.TemporaryDirectory(prefix="wdsprep-") as scratch:
            context = self.context
            if not keep_downloads:
                context = dataclasses.replace(context, raw=f"{scratch}/raw")
            yield dataclasses.replace(self, ledger=Ledger(LocalFolder(scratch)), context=context)
