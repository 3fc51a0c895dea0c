import made_up
import pytest

from wdsprep.dataset.meaning import Combination, check_agreement, differences, merged_video, model_meaning
from wdsprep.dataset.reader import Reader
from wdsprep.errors import UsageError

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


def clips(folder, shapes=((16, 8, 5),), **video):
    recipe = {"video": {"frames": [5], "fps": 16.0, "cuts": "avoid"} | video}
    return Reader.open(made_up.write_clips(folder, [1], shapes=shapes, recipe=recipe)).manifest


@pytest.mark.parametrize("combination", Combination)
def test_video_datasets_may_differ_in_their_lengths_and_not_in_their_rate(tmp_path, combination):
    short, long = clips(tmp_path / "short"), clips(tmp_path / "long", [(16, 8, 9)], frames=[9], cuts="ignore")
    no_clips, fast = clips(tmp_path / "none", [(16, 8)], fps=8.0), clips(tmp_path / "fast", fps=24.0)
    check_agreement({"none": no_clips, "short": short, "long": long}, combination)
    assert merged_video([no_clips, short, long]) == {"frames": [5, 9], "fps": 16.0, "cuts": "ignore"}
    with pytest.raises(UsageError, match=r"short and fast cannot be .*video.fps \(16 in the first and 24 in"):
        check_agreement({"none": no_clips, "short": short, "fast": fast}, combination)


def test_a_dataset_of_stills_joins_a_video_dataset_only_in_a_mix_that_reads_no_time(tmp_path):
    stills = Reader.open(made_up.write_dataset(tmp_path / "stills", [1])).manifest
    datasets = {"stills": stills, "clips": clips(tmp_path / "clips")}
    check_agreement(datasets, Combination.MIX, [["txt"]] * 2)
    for combination, columns in ((Combination.MIX, None), (Combination.MERGE, [["txt"]] * 2)):
        with pytest.raises(UsageError, match="the first is a dataset of stills, .* with `--frames 5`"):
            check_agreement(datasets, combination, columns)
