"""A recipe holds everything that decides what the output means."""

import dataclasses
import hashlib
import importlib
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, create_model, model_validator

from wdsprep.dataset.columns import FIRST_HIDDEN, FIRST_LATENT, Column
from wdsprep.dataset.fields import is_taken
from wdsprep.dataset.identity import FileViews
from wdsprep.encoders import SECTIONS
from wdsprep.encoders.base import Encoder, EncoderSpec
from wdsprep.encoders.captioner import CaptionerSpec
from wdsprep.encoders.each_caption import EachCaption
from wdsprep.encoders.first_frame import FirstHidden, FirstHiddenSpec, FirstLatent, FirstLatentKind
from wdsprep.encoders.prompt import NAME, PipelineName, PipelinePrompt, PromptSpec
from wdsprep.encoders.vae import VaeSpec
from wdsprep.limits import Limits
from wdsprep.media.images.spec import ImageSpec, View
from wdsprep.media.images.views import ViewSpec
from wdsprep.media.video.spec import VideoSpec, parse_video
from wdsprep.records import MAIN, Spec
from wdsprep.sources.references import fields_in
from wdsprep.sources.selection.filters import FilterSpec
from wdsprep.sources.selection.join import JoinSpec
from wdsprep.sources.spec import PACING, SourceSpec


def _model_shorthand(value: Any) -> Any:
    value = _unless_none(value)
    if isinstance(value, str):
        return {"model": value}
    return value


def _without_removed(entries: Any) -> Any:
    """`--text t5=none` takes an encoder out of a recipe."""
    if isinstance(entries, dict):
        return {name: entry for name, entry in entries.items() if entry not in (None, "none")}
    if entries in (None, "none"):
        return {}
    return entries


def _member_name(name: str) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,31}", name) or name in ("latent", "join"):
        raise ValueError("an encoder's name is up to 32 lower-case letters, digits and _, and not latent or join")
    return name


def _view_name(name: str) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,31}", name) or name == MAIN:
        raise ValueError(f"a view's name is up to 32 lower-case letters, digits and _, and not {MAIN}")
    return name


def _section(spec: str) -> Any:
    """The type and the default of a section that holds encoders by name."""
    module, name = spec.split(":")
    entry: Any = Annotated[getattr(importlib.import_module(module), name), BeforeValidator(_model_shorthand)]
    entries: Any = dict[Annotated[str, AfterValidator(_member_name)], entry]
    return Annotated[entries, BeforeValidator(_without_removed)], {}


def _unless_none(value: Any) -> Any:
    if value is False or value == "none":
        return None
    return value


class _Start(Spec):
    model: Annotated[PipelineName | None, BeforeValidator(_unless_none)] = None
    source: SourceSpec = SourceSpec()
    join: JoinSpec | None = None
    filter: FilterSpec = FilterSpec()
    image: ImageSpec = ImageSpec()
    video: Annotated[VideoSpec | None, BeforeValidator(parse_video)] = None  # None in a dataset of stills
    vae: Annotated[VaeSpec | None, BeforeValidator(_model_shorthand)] = VaeSpec()
    prompt: Annotated[PromptSpec | None, BeforeValidator(_unless_none)] = PromptSpec()
    first_latent: Annotated[FirstLatentKind | None, BeforeValidator(_unless_none)] = None
    first_hidden: Annotated[FirstHiddenSpec | None, BeforeValidator(_unless_none)] = None


if TYPE_CHECKING:

    class _WithSections(_Start):
        captioners: dict[str, CaptionerSpec] = {}

else:
    _WithSections = create_model("Sections", __base__=_Start, **{name: _section(x) for name, x in SECTIONS.items()})


class EncoderEntry(NamedTuple):
    """One encoder of a recipe."""

    name: str
    path: str  # in the recipe, such as `vae` or `text.t5`
    spec: EncoderSpec
    view: str = MAIN  # which it sees, if it reads pixels

    @property
    def seen_views(self) -> set[str]:
        return {self.view, *self.spec.further_views} if self.spec.reads_pixels else set()


@dataclasses.dataclass(frozen=True)
class _Given:
    """What a recipe was made from is no part of what it means, so it is not compared."""

    fields: Mapping[str, Any] | None = dataclasses.field(default=None, compare=False)


class Recipe(_WithSections):
    views: Annotated[dict[Annotated[str, AfterValidator(_view_name)], ViewSpec], BeforeValidator(_without_removed)] = {}
    measure: bool | Literal["again"] = False  # with `again`, a prepared dataset does not keep its measures
    seed: int = Field(default=0, ge=0, lt=2**32)
    limit: PositiveInt | None = None
    shard_bytes: PositiveInt = 2_000_000_000
    limits: Limits = Limits()
    _given: _Given = _Given()

    def filled_in_from(self, given: "Recipe") -> "Recipe":
        """The same recipe, which remembers what the user gave before a pipeline's defaults were added."""
        filled = self.model_copy()
        filled._given = _Given(given.as_given())
        return filled

    def as_given(self) -> Mapping[str, Any]:
        return self._given.fields or self.model_dump(exclude_unset=True)

    @model_validator(mode="after")
    def _distinct_names(self) -> "Recipe":
        paths: dict[str, str] = {}
        for entry in self.encoder_entries():
            if paths.setdefault(entry.name, entry.path) != entry.path:
                raise ValueError(f"{entry.name} names both {paths[entry.name]} and {entry.path}; rename one")
        return self

    @model_validator(mode="after")
    def _prompt_has_a_model(self) -> "Recipe":
        if not self.model and self.prompt not in (None, PromptSpec()):
            raise ValueError("`prompt` speaks of a pipeline, and there is none; name it with --model")
        seen = self.prompt.views if self.prompt else ()
        for name in seen:
            if name not in self.views or self.views[name].store == "weights":
                raise ValueError(f"prompt.view names {name}, and no view of that name holds a picture")
            if seen.count(name) > 1:
                raise ValueError(f"prompt.view names {name} twice")
        return self

    @model_validator(mode="after")
    def _scores_can_be_named(self) -> "Recipe":
        for entry in self.encoder_entries():
            if entry.path.startswith("scorers.") and is_taken(entry.name):
                raise ValueError(f"in a condition, {entry.name} is a field of wdsprep's own; rename {entry.path}")
        return self

    @model_validator(mode="after")
    def _masked_photos_keep_their_colors(self) -> "Recipe":
        """Where alpha is the loss mask, a background would bleach what counts by half."""
        given = self.image.model_fields_set
        if "background" not in given and any(view.is_alpha_mask for view in self.views.values()):
            fields = dict(self.image) | {"background": "keep"}
            vars(self)["image"] = ImageSpec.model_construct(set(given), **fields)  # it still counts as a default
        return self

    @model_validator(mode="after")
    def _views_can_be_made(self) -> "Recipe":
        for name, view in self.views.items():
            try:
                view.as_view(name, self.image)
            except ValueError as error:
                raise ValueError(f"views.{name}: {error}") from None
            if view.store != "pixels" and not self.vae:
                raise ValueError(f"views.{name} stores {view.store}, which needs a VAE; or set its `store` to pixels")
        return self

    @model_validator(mode="after")
    def _clips_are_not_kept(self) -> "Recipe":
        for view in self.all_views().values() if self.video else ():
            if view.spec.keep:
                field = "store" if view.store == "pixels" else "keep"
                raise ValueError(f"a video dataset stores no pixels, only latents; leave {view.section}.{field} out")
        return self

    @model_validator(mode="after")
    def _first_frame_can_be_encoded(self) -> "Recipe":
        if (self.first_latent or self.first_hidden) and not self.video:
            raise ValueError("first_latent and first_hidden speak of a clip's first frame, and `video` is off")
        if self.first_latent and (not self.vae or self.vae.use or self.vae.trust_remote_code):
            raise ValueError("first_latent needs one of diffusers' VAEs; name one, or set first_latent to none")
        if self.first_latent == "padded" and self.vae and self.vae.input_range != "signed":
            raise ValueError("first_latent pads with the zeros of signed pixels; leave vae.input_range out")
        if self.first_hidden and not self.model:
            raise ValueError("first_hidden speaks of a pipeline, and there is none; name it with --model")
        return self

    @model_validator(mode="after")
    def _encoders_have_their_views(self) -> "Recipe":
        pictures = [name for name, view in self.all_views().items() if view.store != "weights"]
        for entry in self.encoder_entries():
            if entry.view not in pictures:
                raise ValueError(f"{entry.path}.view names {entry.view}, and the pictures are {', '.join(pictures)}")
        return self

    @model_validator(mode="after")
    def _one_way_to_joined_captions(self) -> "Recipe":
        if self.join and self.join.caption and self.source.caption_names:
            raise ValueError("source.captions takes the joined table's columns too; leave --join-caption out")
        return self

    @model_validator(mode="after")
    def _captioners_can_be_asked(self) -> "Recipe":
        names = list(self.captioners)
        for place, (name, spec) in enumerate(self.captioners.items()):
            if is_taken(name):
                raise ValueError(f"a captioner's name becomes a field, and {name} is one already; call it long, say")
            for view in set(spec.view) - {MAIN}:
                if view not in self.views or self.views[view].store == "weights":
                    raise ValueError(f"captioners.{name}.view names {view}, and no view of that name holds a picture")
            for later in set(spec.quoted_fields).intersection(names[place:]):
                raise ValueError(f"captioners.{name}.prompt has {{{later}}}, but can only quote a captioner before it")
        return self

    @property
    def chooses_generated_captions(self) -> bool:
        """Whether `source.caption` or `source.captions` names a captioner."""
        return not self.captioners.keys().isdisjoint(fields_in([self.source.caption, *self.source.caption_names]))

    @property
    def _quoted_fields(self) -> list[str]:
        """Of the sources, in the captioners' prompts."""
        quoted = (name for spec in self.captioners.values() for name in spec.quoted_fields)
        return [name for name in quoted if name not in ("caption", *self.captioners)]

    @property
    def reading(self) -> SourceSpec:
        """The `source` section as the sources get it, since no source has what the captioners write."""
        if not self.captioners:
            return self.source.deferring(self._span_references, False) if self._span_references else self.source
        is_deferred, references = self.chooses_generated_captions, self._quoted_fields + self._span_references
        for reference in filter(None, (self.source.caption, *self.source.caption_names) if is_deferred else ()):
            own = [name for name in fields_in([reference]) if name not in self.captioners]
            references += [reference] if own == fields_in([reference]) else own
        return self.source.deferring(references, is_deferred)

    @property
    def _span_references(self) -> list[str]:
        return list(self.video.span_references.values()) if self.video else []

    @property
    def view_files(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(view.file for view in self.views.values() if view.file))

    @property
    def file_views(self) -> FileViews:
        return FileViews.of({name: (view.file, view.store) for name, view in self.views.items()})

    @property
    def named_fields(self) -> list[str]:
        """Those that the conditions, the views and the prompts name, which may be a joined table's."""
        return [*self.filter.named_fields, *fields_in([*self.view_files, *self._span_references]), *self._quoted_fields]

    def all_views(self) -> dict[str, View]:
        """Each way in which one of a sample's images becomes pixels. The main view comes first."""
        others = {name: view.as_view(name, self.image) for name, view in self.views.items()}
        views = {MAIN: View(MAIN, MAIN, self.image)} | others
        return {name: dataclasses.replace(view, video=self.video) for name, view in views.items()}

    def encoder_entries(self) -> list[EncoderEntry]:
        entries = []
        if self.vae:
            entries.append(EncoderEntry("latent", "vae", self.vae))
            latent_views = [name for name, view in self.views.items() if view.store == "latent"]
            entries += [EncoderEntry(f"{name}_latent", "vae", self.vae, name) for name in latent_views]
        if self.vae and self.first_latent:
            first = FirstLatent(kind=self.first_latent, **dict(self.vae))
            entries.append(EncoderEntry(FIRST_LATENT, FIRST_LATENT, first))
        if self.model and self.first_hidden:
            states = FirstHidden(model=self.model, **dict(self.first_hidden))
            entries.append(EncoderEntry(FIRST_HIDDEN, FIRST_HIDDEN, states))
        if self.model and self.prompt:
            prompt = PipelinePrompt(model=self.model, **dict(self.prompt))
            entries.append(EncoderEntry(NAME, "prompt", prompt, next(iter(prompt.views), MAIN)))
        for section in SECTIONS:
            named = getattr(self, section).items()
            entries += [EncoderEntry(name, f"{section}.{name}", spec, spec.own_view) for name, spec in named]
        return entries

    def plugins(self, without: Collection[str] = ()) -> dict[str, str]:
        """Each `use`, by the name that it has among a plan's models."""
        uses = {x.name: x.spec.plugin for x in self.encoder_entries() if x.spec.plugin and x.name not in without}
        return uses | {f"filter.{number}": use for number, use in enumerate(self.filter.use)}

    @property
    def has_own_code(self) -> bool:
        """Whether running it would run a plug-in, or a model's own code."""
        return bool(self.plugins()) or any(entry.spec.trusts_remote_code for entry in self.encoder_entries())

    def bind(
        self, pins: Mapping[str, str] | None = None, without: Collection[str] = (), begun: Sequence[Column] = ()
    ) -> list[Encoder]:
        """The encoders, with their configs read. `pins` has an earlier run's revisions, and `begun` its columns."""
        views, entries = self.all_views(), [entry for entry in self.encoder_entries() if entry.name not in without]
        encoders, count = [], self.source.caption_count
        for name, _, spec, view in entries:
            spec = spec.as_begun([column for column in begun if column.encoder == name])
            own, *further = (views[x].at(spec.frame) for x in (view, *spec.further_views))
            encoder = spec.bind(name, own, (pins or {}).get(name), *further)
            if spec.reads_captions and count > 1 and not encoder.take_all_captions(count):
                encoder = EachCaption(encoder, count)
            encoders.append(encoder)
        return encoders

    def _meaning(self) -> dict[str, Any]:
        """All but the fields that a later run may change."""
        changeable: Any = {"limit": True, "limits": True, "source": {"download": PACING}}
        return self.model_dump(mode="json", exclude=changeable)

    def digest(self) -> str:
        """With its defaults filled in. A plan stores the digest that it began with."""
        text = json.dumps(self._meaning(), sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def changes_from(self, stored: "Recipe") -> list[tuple[str, Any, Any]]:
        """Path, stored value and new value of each change that a started dataset cannot take."""
        changes = list(differences((), stored._meaning(), self._meaning()))
        if self.limit is not None and (stored.limit is None or self.limit < stored.limit):
            changes.append(("limit", stored.limit, self.limit))
        return changes


def differences(path: tuple[str, ...], old: Any, new: Any) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            yield from differences((*path, key), old.get(key), new.get(key))
    elif old != new:
        yield ".".join(path), old, new
