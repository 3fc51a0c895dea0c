import pytest

from wdsprep.dataset.meaning import differences, model_meaning

HUB = {"model": "own/name", "subfolder": "vae", "revision": "abc"}
LOCAL = HUB | {"model": "/models/one"}


@pytest.mark.parametrize(
    ("first", "changes", "aspects"),
    [
        (HUB, {"model": "mirror/name"}, []),
        (HUB, {"subfolder": "vae_1_0"}, ["subfolder"]),
        (HUB, {"revision": "abc+tokens:ftfy"}, ["revision"]),
        (HUB, {"image_positions": "rows and columns"}, ["image_positions"]),
        (HUB, {"diffusers": "0.40"}, []),
        (LOCAL, {"model": "/elsewhere/vae", "subfolder": ""}, []),
        (LOCAL | {"model": "/a/score.py:light"}, {"model": "/b/moved.py:light"}, []),
        (LOCAL | {"model": "/a/score.py:light"}, {"model": "/a/score.py:dark"}, ["model"]),
        (HUB | {"model": "timm:vit_s//a/weights"}, {"model": "timm:vit_s//b/weights"}, []),
        (HUB | {"model": "timm:vit_s//a/weights"}, {"model": "timm:vit_b//a/weights"}, ["model"]),
        (HUB | {"revision": ""}, {"model": "other/name"}, ["model"]),
    ],
)
def test_a_model_is_known_by_what_it_is_and_not_by_where_it_lies(first, changes, aspects):
    assert [x.aspect for x in differences(model_meaning(first), model_meaning(first | changes))] == aspects
