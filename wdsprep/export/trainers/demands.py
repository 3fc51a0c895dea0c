"""Holds a dataset against what a trainer's own caching script would have stored."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from wdsprep.dataset.columns import FIRST_HIDDEN, FIRST_LATENT, Column, Role, view_latents, with_role
from wdsprep.dataset.migrations.runs import known_faults
from wdsprep.dataset.migrations.stored import has_library_tokens
from wdsprep.encoders.prompt import NAME as PROMPT
from wdsprep.encoders.prompt.clips import USUAL_LENGTHS
from wdsprep.encoders.prompt.families import FAMILIES
from wdsprep.encoders.prompt.index import PipelineIndex
from wdsprep.errors import UsageError
from wdsprep.export.feed import Feed
from wdsprep.export.trainers.refusals import Fault, fault_of_sizes, refusal, refusal_from_sources
from wdsprep.recipe import Recipe
from wdsprep.recipe.controls import control_names
from wdsprep.recipe.loading import load_recipe
from wdsprep.records import MAIN, bucket_shape

T = TypeVar("T")
HIDDEN, POOLED = f"{PROMPT}_hidden", f"{PROMPT}_pooled"


@dataclass(frozen=True)
class Demands:
    content: Literal["mean", "sample"]  # what it takes from the VAE's posterior
    is_raw: bool = False  # its training step normalises the latents itself
    stride: int = 8
    multiple: int = 16  # of a picture's sides, in pixels
    controls: range = range(1)  # how many a sample may have
    takes_a_mask: bool = False
    flips_itself: bool = False  # it draws between a picture and its mirror image
    encodes_text_itself: bool = False  # if the cache has none
    text_columns: tuple[str, ...] = (HIDDEN,)
    options: Mapping[str, Any] = field(default_factory=dict)  # of the pipeline's `encode_prompt`
    most_tokens: int | None = None  # where it cuts a text that is stored without padding
    has_trained_tokens: bool = False  # which transformers 5 does not give for this model
    fps: float | None = None  # for which it takes every clip. None if it takes no clips
    needs_first_frame: bool = False  # it trains image-to-video


@dataclass(frozen=True)
class Chosen:
    """The columns that go into the cache."""

    sizes: list[Column]  # the main image's latent, and those of its other sizes
    controls: list[Column]
    weights: Column | None
    text: list[Column]  # of the first caption
    first_latent: Column | None
    first_hidden: Column | None


def _likely_pipeline(recipe: Mapping[str, Any]) -> str:
    """A built-in recipe takes its text encoders out of their pipeline."""
    return next((x["model"] for x in recipe.get("text", {}).values() if x.get("subfolder")), "PIPELINE")


def for_family(feed: Feed, by_family: Mapping[str, T]) -> T:
    manifest, known = feed.manifest, ", ".join(by_family)
    if not manifest.recipe.get("model"):
        fault = Fault(f"a dataset that is made for a pipeline of {known}", {"model": _likely_pipeline(manifest.recipe)})
        raise refusal(feed, [fault])
    kind = manifest.models.get(PROMPT, {}).get("class") or PipelineIndex.find(manifest.recipe["model"]).kind
    name = FAMILIES[kind].name if kind in FAMILIES else kind
    if name not in by_family:
        raise UsageError(f"the format {feed.format} is for {known}, and {feed.dataset} is made for {name}")
    return by_family[name]


def _latent_faults(latent: Column | None, recipe: Recipe, demands: Demands) -> Iterator[Fault]:
    if not (latent and recipe.vae) or recipe.vae.use:
        changes = {"model": recipe.model, "vae": {"latent": demands.content}}
        yield Fault("latents from the pipeline's own VAE", changes)
        return
    if latent.settings["content"] not in (demands.content, "moments"):
        wanted = "the mean of the VAE's output" if demands.content == "mean" else "a draw from the VAE's output"
        yield Fault(wanted, {"vae.latent": demands.content})
    if not (demands.is_raw or recipe.vae.normalize):
        yield Fault("normalised latents", {"vae.normalize": True})
    if latent.settings["input_range"] != "signed":
        yield Fault("a VAE that was fed [-1, 1]", {"vae.input_range": "signed"})


def _longest_text(feed: Feed) -> int:
    """In tokens. The indexes tell which member is the largest, so that no other is read."""
    reader = feed.reader
    names = [x.name for x in with_role(reader.columns.values(), Role.HIDDEN) if x.encoder == PROMPT]
    largest = (0, 0, 0, "")
    for number, shard in enumerate(reader.each_shard()):
        for name in names:
            sizes = shard.member_sizes(name)
            largest = max(largest, (int(sizes.max()), number, int(sizes.argmax()), name))
    size, number, row, name = largest
    return len(reader.sample(number, row, [name])[1][name]) if size else 0


def _text_faults(feed: Feed, recipe: Recipe, demands: Demands) -> Iterator[Fault]:
    manifest = feed.manifest
    if not recipe.prompt:
        if not demands.encodes_text_itself:
            yield Fault("the encoded text", {"model": recipe.model})
        return
    if lacking := [name for name in demands.text_columns if name not in manifest.columns]:
        # A job runs a text encoder again only if its section changes.
        store = "float32" if recipe.prompt.store == "float16" else "float16"
        yield Fault(f"the column {lacking[0]}", {"prompt.store": store})
        return
    settings = manifest.models[PROMPT]["settings"]
    for name, value in demands.options.items():
        if settings.get(name, value) != value:
            yield Fault(f"text that is encoded with {name}={value}", {f"prompt.options.{name}": value})
    ours, theirs = settings.get("max_sequence_length"), demands.most_tokens
    if ours and theirs and ours != theirs and _longest_text(feed) >= min(ours, theirs + 1):
        yield Fault(f"long captions that are cut at {theirs} tokens", {"prompt.options.max_sequence_length": theirs})
    has_other_tokens = recipe.prompt.tokenization == "library" or has_library_tokens(manifest.format_version)
    if demands.has_trained_tokens and has_other_tokens:
        yield Fault("the tokens that the model was trained with", {"prompt.tokenization": "trained"})
    if PROMPT in known_faults(manifest.models):
        yield Fault("text that is encoded again, since an earlier release computed it wrongly", {})


def _view_faults(recipe: Recipe, controls: list[str], demands: Demands) -> Iterator[Fault]:
    for name in controls:
        if recipe.views[name].store != "latent":
            yield Fault(f"the latents of the control {name}", {f"views.{name}.store": "latent"})
    masks = [name for name, view in recipe.views.items() if view.store == "weights"]
    if too_many := masks[int(demands.takes_a_mask) :]:
        wanted = "at most one mask" if demands.takes_a_mask else "a dataset with no mask, since its loss takes none"
        yield Fault(wanted, {f"views.{name}": "none" for name in too_many})


def _first_frame_faults(feed: Feed, recipe: Recipe) -> Iterator[Fault]:
    """Wan 2.2 has no image encoder."""
    columns = feed.manifest.columns
    if FIRST_LATENT not in columns or recipe.first_latent != "padded":
        yield Fault("the latent of the first frame", {FIRST_LATENT: "padded"})
    if FIRST_HIDDEN in columns:
        lacks_states = columns[FIRST_HIDDEN].settings.get("resize") != "original"
    else:
        lacks_states = bool(PipelineIndex.find(str(recipe.model)).clips().image_states)
    if lacks_states:
        need = "CLIP's states for the first frame, resized as in Wan's own code"
        yield Fault(need, {f"{FIRST_HIDDEN}.resize": "original"})


def _shape_faults(feed: Feed, recipe: Recipe, demands: Demands) -> Iterator[Fault]:
    sides = [side for bucket in feed.manifest.buckets for side in bucket_shape(bucket)[:2]]
    for view in recipe.all_views().values():
        if view.image == MAIN and view.store == "latent" and view.name != MAIN:
            sides += [side for size in view.sizes for side in size]
    if any(side % demands.multiple for side in sides):
        yield fault_of_sizes(recipe, demands.multiple)
    if feed.manifest.clips and recipe.video and recipe.video.fps != demands.fps:
        yield Fault(f"clips at {demands.fps:g} frames a second", {"video.fps": demands.fps})
    if demands.needs_first_frame and not recipe.video:
        yield Fault("a video dataset", {"video": {"frames": USUAL_LENGTHS, "fps": demands.fps}, FIRST_LATENT: "padded"})


def _check_what_no_new_column_mends(feed: Feed, recipe: Recipe, controls: list[str], demands: Demands) -> None:
    if not demands.fps:
        feed.only_stills()
    latent = feed.manifest.latent
    if latent and latent.settings["stride"] != demands.stride:
        raise UsageError(
            f"the trainer of the format {feed.format} knows this model only with a VAE of stride {demands.stride}, "
            f"and that of {feed.dataset} has {latent.settings['stride']}"
        )
    if len(controls) not in demands.controls:
        raise refusal(feed, [Fault("a control, which is the picture before the edit", {"views.control.file": "FILE"})])
    if faults := list(_shape_faults(feed, recipe, demands)):
        raise refusal_from_sources(feed, recipe, faults, demands.content)


def _warn_of_other_views(feed: Feed, recipe: Recipe, chosen: Chosen) -> None:
    used = {column.view for column in (*chosen.sizes, *chosen.controls, chosen.weights) if column}
    if others := [f"the view {name}" for name in recipe.views if name not in used]:
        feed.warn(f"the format {feed.format} leaves out {', '.join(others)}, for which the trainer has no use")


def choose_columns(feed: Feed, demands: Demands) -> Chosen:
    """Refuses a dataset that cannot give what the trainer's own script would."""
    recipe, columns = load_recipe(feed.manifest.recipe), feed.manifest.columns
    controls = control_names(recipe)[: demands.controls[-1]]
    _check_what_no_new_column_mends(feed, recipe, controls, demands)
    faults = [*_latent_faults(feed.manifest.latent, recipe, demands), *_view_faults(recipe, controls, demands)]
    if demands.text_columns:
        faults += _text_faults(feed, recipe, demands)
    if demands.needs_first_frame:
        faults += _first_frame_faults(feed, recipe)
    if faults:
        raise refusal(feed, faults)

    plain = [column for column in columns.values() if not column.mirrors]
    latents = {column.view: column for column in view_latents(plain)}
    weights = next(iter(with_role(plain, Role.WEIGHTS)), None)
    sizes = [MAIN]
    if not (controls or weights or demands.needs_first_frame):  # which are made for the main size alone
        sizes += [name for name, view in recipe.views.items() if not view.file and name in latents]
    text = [columns[name] for name in demands.text_columns] if recipe.prompt else []
    first = (columns.get(name) if demands.needs_first_frame else None for name in (FIRST_LATENT, FIRST_HIDDEN))
    chosen = Chosen([latents[name] for name in sizes], [latents[name] for name in controls], weights, text, *first)
    _warn_of_other_views(feed, recipe, chosen)
    return chosen
