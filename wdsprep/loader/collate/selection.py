"""Which stored member fills which column of a batch, sample by sample."""

import shlex
from collections.abc import Mapping, Sequence

import numpy as np

from wdsprep.dataset.codecs.arrays import to_npy
from wdsprep.dataset.codecs.members import Members, one_by_one, with_ranges
from wdsprep.dataset.codecs.padding import with_masks
from wdsprep.dataset.columns import CAPTION, Column, Role, numbered, view_latents, with_role
from wdsprep.dataset.reader import Reader
from wdsprep.errors import UsageError
from wdsprep.loader.collate.choices import Choices, Draws
from wdsprep.records import MAIN

_DROPPED = -1  # stands for a caption's number


def count_captions(reader: Reader) -> int:
    """How many captions a sample has room for."""
    numbers = [column.caption for column in reader.columns.values() if column.caption is not None]
    return max(numbers, default=-1) + 1


def views_in(columns: Sequence[Column]) -> list[str]:
    """The views whose pixels these columns are made of. JSON only describes a view."""
    of_crops = [column for column in columns if column.dtype != "json" and not column.is_of_whole_picture]
    return list(dict.fromkeys(column.view for column in of_crops if column.view))


def _check_draw(reader: Reader, columns: Sequence[Column]) -> None:
    latents = [column for column in view_latents(columns) if not column.mirrors]
    if not latents or any(column.settings["content"] != "moments" for column in latents):
        raise UsageError(f"draw=True needs the column latent, encoded with vae.latent=moments; {reader.url} was not")


def _check_flip(reader: Reader, columns: Sequence[Column]) -> None:
    url, recipe = reader.url, reader.manifest.recipe
    for view in views_in(columns) or [MAIN]:
        own = recipe.get("views", {}).get(view, {}).get("flip")  # None follows the main image
        if own is False:
            raise UsageError(
                f"flip=True mirrors all views together, and {url} was encoded with views.{view}.flip=false; "
                "leave that view out of columns, or encode it with flips"
            )
        if not (own or recipe["image"]["flip"]):
            raise UsageError(f"flip=True needs a dataset that was encoded with image.flip=true; {url} was not")
    mirrored = {column.mirrors for column in reader.columns.values()}
    for column in columns:
        needs_a_mirror = column.view and column.encoder and column.role is not Role.MASK and not column.mirrors
        if needs_a_mirror and not column.is_of_whole_picture and column.name not in mirrored:
            raise UsageError(f"flip=True needs the mirror image of {column.name}, and {url} has none")


def _check_label_dropout(reader: Reader, columns: Sequence[Column], choices: Choices) -> None:
    if not with_role(columns, Role.LABEL):
        raise UsageError("label_dropout needs the labels, cls, among the columns")
    if not choices.num_classes:
        raise UsageError(
            f"{reader.url} has labels but no class names, so label_dropout needs their number; give num_classes"
        )


def _check(reader: Reader, columns: Sequence[Column], choices: Choices) -> None:
    has_text = any(column.caption is not None and column.role is not Role.SCORE for column in columns)
    if choices.draw:
        _check_draw(reader, columns)
    if choices.flip:
        _check_flip(reader, columns)
    if choices.caption_dropout and not has_text:
        raise UsageError("caption_dropout needs a caption or a text encoding among the columns")
    if choices.caption_weights and not has_text:
        raise UsageError("caption_weights needs a caption or a text encoding among the columns")
    if choices.label_dropout:
        _check_label_dropout(reader, columns, choices)


def _empty_members(reader: Reader, columns: Sequence[Column]) -> dict[str, bytes]:
    """What a sample gets if its captions are dropped, unless it has an empty instruction of its own."""
    encodings, members = reader.empty_caption(), {}
    for column in columns:
        if column.role is Role.CAPTION:
            members[column.name] = b""
        elif column.role is Role.SCORE:  # such a sample keeps that of its first caption
            continue
        elif column.caption is not None and column.view:
            raise UsageError(
                f"caption_dropout cannot be used with {column.name} of {reader.url}: its text encoder also saw "
                f"the view {column.view}, so no one encoding stands for the empty caption. Encode one for each sample, "
                f"with: wdsprep encode {shlex.quote(reader.url)} --set prompt.empty_instruction=true --out NEW"
            )
        elif column.caption is not None:
            if column.name not in encodings:
                raise UsageError(f"caption_dropout needs the empty caption's {column.name}; {reader.url} has none")
            members[column.name] = to_npy(encodings[column.name])
    return members


def _own_empties(reader: Reader) -> dict[str, str]:
    """From a column to the one with each sample's own empty instruction, which serves all of its captions."""
    numbers = range(count_captions(reader))
    return {numbered(x.empty_of, n): x.name for x in reader.columns.values() if x.empty_of for n in numbers}


def _of_caption(reader: Reader, name: str, number: int) -> str:
    """The column that holds for another caption what this one holds for the first."""
    column = reader.columns.get(name, CAPTION)
    if column.caption is None:
        return name
    wanted = column.of_caption(number).name
    if wanted not in reader.columns:
        raise UsageError(
            f"caption_weights needs each caption's encodings, and its text to tell whether it is missing; "
            f"{reader.url} has no column {wanted}"
        )
    return wanted


def _mirror_images(names: Sequence[str], columns: Mapping[str, Column]) -> tuple[str, ...]:
    mirror_of = {column.mirrors: name for name, column in columns.items()}
    return tuple(mirror_of.get(name, name) for name in names)


class MemberChoice:
    """The only place where a sample's members are swapped for others: those of its mirror image or of another caption.

    `columns` are the batch's. For each sample, `stored_names` says which member to read in each one's place, and
    `as_columns` files what was read under the names of `columns`.
    """

    def __init__(self, reader: Reader, names: Sequence[str], choices: Choices) -> None:
        self.columns = [reader.columns[name] for name in with_masks(names, reader.columns)]
        _check(reader, self.columns, choices)
        if choices.flip:  # each is then drawn in place of the column that it mirrors
            self.columns = [column for column in self.columns if not column.mirrors]
        self._names = with_ranges([column.name for column in self.columns], reader.columns)

        self.captions: tuple[str, ...] = ()  # the text of each caption, if there are several to draw from
        by_caption = [self._names]
        if choices.caption_weights and count_captions(reader) > 1:
            numbers = range(count_captions(reader))
            self.captions = tuple(_of_caption(reader, CAPTION.name, number) for number in numbers)
            by_caption = [[_of_caption(reader, name, number) for name in self._names] for number in numbers]

        self._flips = choices.flip
        self._empty: dict[str, bytes] = {}
        if choices.caption_dropout:
            own = _own_empties(reader)
            self._empty = _empty_members(reader, [column for column in self.columns if column.name not in own])
            by_caption.append([own.get(name, name) for name in self._names])  # at the place _DROPPED
        self._stored = [(tuple(each), _mirror_images(each, reader.columns)) for each in by_caption]
        self.all_names = {*self.captions, *(name for pair in self._stored for name in pair[choices.flip] + pair[0])}

    def stored_names(self, captions: np.ndarray, draws: Draws) -> list[tuple[str, ...]]:
        if len(self._stored) == 1 and not self._flips:
            return [self._stored[0][0]] * len(captions)
        places = np.where(draws.caption_drops, _DROPPED, captions).tolist()
        return [self._stored[place][flip] for place, flip in zip(places, draws.flips.tolist(), strict=True)]

    def as_columns(self, columns: Sequence[Members], draws: Draws) -> dict[str, Members]:
        members = dict(zip(self._names, columns, strict=True))
        if self._empty and draws.caption_drops.any():
            drops = draws.caption_drops.tolist()
            for name, empty in self._empty.items():
                members[name] = [empty if drop else x for x, drop in zip(one_by_one(members[name]), drops, strict=True)]
        return members
