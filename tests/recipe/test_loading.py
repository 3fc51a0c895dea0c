import kit
import pytest

from wdsprep import UsageError
from wdsprep.recipe import Recipe
from wdsprep.recipe.loading import load_recipe, parse_assignment

DEFAULTS = """
image:  {size: 256, crop: center, resample: bicubic, buckets: false, flip: false, keep: false}
filter: {min_side: 0, max_aspect: null, need_caption: false}
vae:    {model: stabilityai/sd-vae-ft-mse, latent: sample, normalize: true, store: float16}
seed: 0
"""


def with_set(*assignments, recipe=None):
    return load_recipe(recipe, map(parse_assignment, assignments))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_documented_defaults(tmp_path, encoding):
    assert load_recipe(kit.write(tmp_path / "r.yaml", DEFAULTS.replace("\n", "\r\n").encode(encoding))) == Recipe()


@pytest.mark.parametrize(
    "section", sorted(set(Recipe.model_fields) - {"vae", "prompt", "measure", "seed", "shard_bytes"})
)
def test_a_section_whose_lines_are_all_commented_out_has_its_defaults(tmp_path, section):
    assert load_recipe(kit.write(tmp_path / "r.yaml", f"{section}:\n  # size: 512\n")) == Recipe()


def test_set_changes_one_field_and_a_stored_recipe_reads_back():
    recipe = with_set("vae.latent=moments", "image.size=640x384", "image.buckets.step=32", "filter.where=a >= 5")
    assert (recipe.vae.latent, recipe.vae.store, recipe.image.size) == ("moments", "float16", (640, 384))
    assert (recipe.image.buckets.step, recipe.filter.where) == (32, ("a >= 5",))
    assert Recipe.model_validate(recipe.model_dump(mode="json")) == recipe


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("vae.latnt=mean", "unknown recipe field vae.latnt; did you mean latent"),
        ("zzz=1", "the fields there are .*image"),
        ("vae.latent=median", "vae.latent is 'median'.*'sample', 'mean' or 'moments'"),
        ("image.size=big", "image.size.*640x384"),
        ("image.size=0", "greater than 0"),
        ("seed", "path=value"),
        ("image.buckets=[1,", "--set image.buckets"),
        ("filter.where=__import__('os')", "one comparison"),
    ],
)
def test_errors_are_one_line_and_name_the_field(assignment, message):
    with pytest.raises(UsageError, match=message) as error:
        with_set(assignment)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nseed: 2", "seed is given twice"),
        ("image:\n\tsize: 1", "line 2"),
        ("- a", "sections"),
        ("", "sections"),
        ("vae:\nseed: 1", "vae: none"),
    ],
)
def test_bad_files(tmp_path, text, message):
    with pytest.raises(UsageError, match=message):
        load_recipe(kit.write(tmp_path / "r.yaml", text))


def test_a_code_fence_is_ignored_and_a_tab_is_named(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_bytes(b"```yaml\r\nseed: 3\r\n```\r\n")
    assert load_recipe(path).seed == 3
    path.write_text("image:\n\tsize: 64\n")
    with pytest.raises(UsageError, match="line 2: YAML takes no tab here; use spaces"):
        load_recipe(path)
