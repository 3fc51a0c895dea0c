"""Which views are controls, and what each family's defaults make of them."""

import json
import shlex

import pytest

from wdsprep import UsageError
from wdsprep.dataset.migrations.views import recipe_as_today
from wdsprep.recipe import controls
from wdsprep.recipe.loading import going_on_from, load_recipe, parse_assignment
from wdsprep.recipe.pipeline_defaults import with_pipeline_defaults

KONTEXT, EDIT, PLUS = "FluxKontextPipeline", "QwenImageEditPipeline", "QwenImageEditPlusPipeline"
FLUX2, QWEN21, PLAIN = "Flux2Pipeline", "QwenImage21Pipeline", "FluxPipeline"
ONE, TWO = "views.control.file=a.png", "views.control.file=a.png views.second.file=b.png"


@pytest.fixture
def resolve(tmp_path, vae_path):
    """A recipe from `--set` flags, for a pipeline of which only the index and the VAE exist."""

    def resolve(kind, flags=""):
        folder = tmp_path / kind
        if not folder.exists():
            folder.mkdir()
            (folder / "model_index.json").write_text(json.dumps({"_class_name": kind}))
            (folder / "vae").symlink_to(vae_path)
        changes = [parse_assignment(word) for word in shlex.split(flags) if word != "--set"]
        return with_pipeline_defaults(load_recipe({"model": str(folder)}, changes))

    return resolve


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("views.hi.size=512", []),
        ("views.m.file=m.png views.m.store=weights", []),
        ("views.edit_mask.file=m.png views.edit_mask.store=pixels", []),
        ("source.image=target.png views.again.file=target.png", []),
        ("views.style.file=s.png views.before.file=b.png", ["style", "before"]),
        (
            "views.control10.file=c views.x.file=x views.control2.file=b views.control.file=a",
            ["control", "control2", "control10", "x"],
        ),
        ("views.hi.file=a.png views.hi.size=512 views.control.file=a.png", ["control"]),
        (f"{TWO} prompt.view=second,control", ["second", "control"]),
        (f"{TWO} prompt.view=[second]", ["second"]),
    ],
)
def test_which_views_are_controls(resolve, flags, expected):
    recipe = resolve(PLUS, flags)
    assert controls.control_names(recipe) == list(recipe.prompt.views) == expected
    assert controls.lacks_control(recipe) == (not expected)


def test_only_some_families_need_a_control(resolve):
    recipes = {kind: resolve(kind) for kind in (KONTEXT, EDIT, PLUS, FLUX2, QWEN21, PLAIN)}
    assert [kind for kind, x in recipes.items() if controls.lacks_control(x)] == [KONTEXT, EDIT, PLUS]
    assert [kind for kind, x in recipes.items() if not controls.takes_controls(x)] == [PLAIN]
    assert not controls.lacks_control(load_recipe(None))


@pytest.mark.parametrize("kind", [KONTEXT, EDIT, PLUS, FLUX2, QWEN21])
@pytest.mark.parametrize(
    "flags",
    [
        "",
        "prompt=none",
        "image.size=512 image.resample=box views.hi.size=768",
        "views.control.size=512",
        "views.control.store=pixels views.mask.file=-mask.png views.mask.store=weights",
    ],
)
def test_found_controls_give_the_recipe_that_their_flags_give(resolve, kind, flags):
    files = ["it's before/"] if kind in (KONTEXT, EDIT) else ["source.png", "refs/", "images.2"]
    found, given = (
        controls.with_controls(resolve(kind, flags), files),
        resolve(kind, f"{flags} {controls.control_flags(files)}"),
    )
    assert found.model_dump() == given.model_dump()
    assert [found.views[name].file for name in controls.control_names(found)] == files
    assert [bool(found.views[name].optional) for name in controls.control_names(found)] == [False, True, True][
        : len(files)
    ]


def test_what_the_user_has_set_stays(resolve):
    flags = f"{TWO} views.third.file=c.png views.second.crop=center views.third.aligned=false views.third.buckets=true"
    recipe = resolve(FLUX2, f"{flags} image.resample=bicubic")
    assert [view.crop for view in recipe.views.values()] == ["flux2", "center", None]
    assert recipe.image.resample == "bicubic"
    assert resolve(FLUX2).image.resample == resolve(PLAIN, ONE).image.resample == "bicubic"


@pytest.mark.parametrize(
    ("kind", "flags", "message"),
    [
        (EDIT, f"{ONE} views.control2.file=b.png", r"takes one control.*control, control2.*prompt\.view=control"),
        (EDIT, "views.before.file=a.png views.depth.file=b.png", r"takes one control.*prompt\.view=before"),
        (KONTEXT, f"{ONE} prompt.view=control", "sees no picture"),
        (EDIT, f"{TWO} prompt.view=control,second", "Edit takes one control"),
        (PLUS, f"{ONE} views.control.optional=true", r"views\.control cannot be optional"),
        (QWEN21, f"{ONE} views.control.optional=true", r"views\.control cannot be optional"),
        (PLUS, "views.hi.size=512 prompt.view=hi", "hi, which shows the main image"),
        (PLUS, f"{ONE} prompt.view=control,typo", "typo, and no view of that name"),
        (PLUS, f"{ONE} prompt.view=control,control", "twice"),
        (PLAIN, f"{ONE} prompt.view=control", "sees no picture"),
        (KONTEXT, f"{ONE} prompt.empty_instruction=true", "always stored"),
        (QWEN21, "prompt.empty_instruction=true", "always stored"),
    ],
)
def test_refusals(resolve, kind, flags, message):
    with pytest.raises(UsageError, match=message):
        resolve(kind, flags)


def test_a_text_encoder_that_takes_one_picture_gets_the_view_called_control(resolve):
    assert resolve(EDIT, TWO).prompt.view == "control"
    recipe = resolve(EDIT, f"{TWO} prompt.view=second")
    assert [view.crop for view in recipe.views.values()] == [None, "qwen"]


def test_a_rule_takes_the_area_of_its_view(resolve):
    view = resolve(PLUS, f"{ONE} views.control.size=512 views.control.crop=qwen").all_views()["control"]
    assert view.if_unaligned.output_size((1000, 250)) == (1024, 256)


@pytest.mark.parametrize(("kind", "seen"), [(KONTEXT, None), (FLUX2, None), (QWEN21, None), (PLUS, "control")])
def test_the_command_of_an_earlier_release_still_fits_its_dataset(resolve, kind, seen):
    """Version 0.2.0 had no crop for controls, resized them as any picture, and showed a text encoder one at most."""
    call = resolve(kind, f"{TWO} views.second.aligned=false")
    old = call.model_dump(mode="json")
    old["image"]["resample"], old["prompt"]["view"] = "bicubic", seen
    for view in old["views"].values():
        view |= {"crop": None, "aligned": view["aligned"] is None}
        del view["optional"], view["max_stretch"]
    stored = load_recipe(recipe_as_today(old))
    assert call.changes_from(stored)
    assert not going_on_from(stored, call).changes_from(stored)
