"""How long a stored dataset's captions are for each of its text encoders.

The lengths follow from the stored captions and the models' revisions. This loads the tokenizers, but no weights.
"""

from collections.abc import Callable, Iterator, Sequence

from wdsprep.dataset.columns import Role, numbered, with_role
from wdsprep.dataset.manifest import Manifest
from wdsprep.encoders.base import Encoder, TokenCount
from wdsprep.errors import SourceError, UsageError, describe
from wdsprep.recipe.loading import load_recipe

_CAPTIONS_AT_ONCE = 32


def _text_encoders(manifest: Manifest, trusted: bool, warn: Callable[[str], None]) -> Iterator[Encoder]:
    columns = manifest.columns.values()
    of_text = with_role(columns, Role.TOKENS, Role.MASK, Role.HIDDEN, Role.POOLED)
    names = {column.encoder for column in of_text if column.caption is not None} & manifest.models.keys()
    if not (names and with_role(columns, Role.CAPTION)):
        return
    recipe = load_recipe(manifest.recipe)
    views = recipe.all_views()
    for name, _, spec, view in (entry for entry in recipe.encoder_entries() if entry.name in names):
        try:
            if spec.trusts_remote_code and not trusted:
                raise UsageError("it brings its own code; if you trust it, add --trust-remote-code")
            yield spec.bind(
                name, views[view], manifest.models[name]["revision"], *(views[x] for x in spec.further_views)
            )
        except (UsageError, SourceError, OSError) as error:
            warn(f"the captions' lengths for {name} are left out, since they take its tokenizer: {describe(error)}")


class TokenCounter:
    def __init__(self, manifest: Manifest, trusted: bool, warn: Callable[[str], None]) -> None:
        self._encoders = list(_text_encoders(manifest, trusted, warn))

    def _counts(self, encoder: Encoder, captions: Sequence[str]) -> dict[str, list[TokenCount]]:
        """Equal captions are counted once."""
        distinct, found = list(dict.fromkeys(captions)), dict[str, dict[str, TokenCount]]()
        for start in range(0, len(distinct), _CAPTIONS_AT_ONCE):
            some = distinct[start : start + _CAPTIONS_AT_ONCE]
            for name, counts in encoder.count_tokens(some).items():
                found.setdefault(name, {}).update(zip(some, counts, strict=True))
        return {name: [counts[caption] for caption in captions] for name, counts in found.items()}

    def columns(self, captions: Sequence[str], number: int = 0) -> dict[str, list[int] | list[bool]]:
        """NAME_length and NAME_cut, for the samples' captions of that number.

        A pipeline with several tokenizers has them for each, and under its own name the greatest length and any cut.
        """
        columns: dict[str, list[int] | list[bool]] = {}
        for encoder in self._encoders:
            counts = self._counts(encoder, captions)
            parts = {name: [own] for name, own in counts.items() if len(counts) > 1}
            for name, own in ({encoder.name: list(counts.values())} | parts).items():
                rows = list(zip(*own, strict=True))
                columns[numbered(f"{name}_length", number)] = [max(x.length for x in row) for row in rows]
                columns[numbered(f"{name}_cut", number)] = [any(x.is_cut for x in row) for row in rows]
        return columns
