import pytest

from wdsprep import UsageError
from wdsprep.recipe.loading import load_recipe, parse_assignment


@pytest.mark.parametrize(
    ("sizes", "main", "views"),
    [
        ("512,1024", 512, {"hi": 1024}),
        ("1024, 512, 768", 512, {"mid": 768, "hi": 1024}),
        ("256,512,640x480,1024", 256, {"mid": 512, "mid2": "640x480", "hi": 1024}),
    ],
)
def test_a_list_of_sizes_is_the_recipe_with_those_views(sizes, main, views):
    spelled_out = load_recipe({"image": {"size": main}, "views": {name: {"size": x} for name, x in views.items()}})
    assert load_recipe(None, [parse_assignment(f"image.size={sizes}")]) == spelled_out
    assert load_recipe({"image": {"size": sizes}}) == spelled_out


def test_only_a_view_that_is_cut_as_the_main_image_is_gets_each_size():
    views = {"mask": {"store": "weights"}, "style": {"file": "a.png", "aligned": False}, "hi": {"crop": "random"}}
    recipe = load_recipe({"views": views}, [("image.size", "256,512")])
    assert list(recipe.views) == ["mask", "style", "hi", "hi_mask"]
    assert (recipe.views["hi"].crop, recipe.views["hi"].size) == ("random", (512, 512))
    assert (recipe.views["hi_mask"].store, recipe.views["hi_mask"].size) == ("weights", (512, 512))


@pytest.mark.parametrize(
    ("sizes", "message"),
    [("512,", "write several sizes as"), ("0,512", "write several"), ("512,512", "twice"), ("256,512", "called hi")],
)
def test_a_wrong_list_is_named(sizes, message):
    with pytest.raises(UsageError, match=message):
        load_recipe({"views": {"hi": {"file": "a.png"}}}, [("image.size", sizes)])
