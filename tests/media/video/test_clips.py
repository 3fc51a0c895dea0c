import itertools
import random

import numpy as np
import pytest
import videos
from clipped import clips_of, opened, refusal

from wdsprep.errors import Rejected
from wdsprep.media.video.clips import take_clip
from wdsprep.media.video.scenes import with_cuts
from wdsprep.records import Clip

SIZE = 32, 32


def shots(*lengths, speed=1.0):
    return np.concatenate([videos.scene(seed, length, SIZE, speed) for seed, length in enumerate(lengths)])


def placed(data, stretch=(0, None), **spec):
    taken = clips_of(data, stretch, lambda frame: frame.time, **{"frames": (17, 49, 81), "fps": 16} | spec)
    return [(round(one.clip.start * 16), one.clip.frames) for one in taken]


@pytest.mark.parametrize(
    ("lengths", "spec", "expected"),
    [
        ((70,), {}, [(0, 49)]),
        ((81,), {}, [(0, 81)]),
        ((10, 60, 100), {}, [(10, 49)]),
        ((10, 60, 100), {"cuts": "ignore"}, [(0, 81)]),
        ((70,), {"clips": "chunk"}, [(0, 49), (49, 17)]),
        ((70, 5, 100), {"clips": "chunk"}, [(0, 49), (49, 17), (75, 81), (156, 17)]),
        ((70,), {"clips": "chunk", "frames": (1, 17, 49)}, [(0, 49), (49, 17)]),
        ((10,), {"clips": "chunk", "frames": (1, 17)}, [(0, 1)]),
        ((3, 20), {"frames": (1, 17)}, [(3, 17)]),
        ((11,), {"clips": 3, "frames": (1, 17)}, [(5, 1)]),
        ((101,), {"clips": "middle"}, [(10, 81)]),
        ((90,), {"clips": 3, "frames": 10}, [(10, 10), (40, 10), (70, 10)]),
        ((98,), {"clips": 5, "frames": (17, 49)}, [(0, 49), (49, 49)]),
        ((20, 12, 12, 12), {"clips": "middle", "frames": 17}, [(0, 17)]),
        ((10, 20, 10), {"clips": 2, "frames": 17}, [(11, 17)]),
    ],
)
def test_where_clips_lie(lengths, spec, expected):
    assert placed(videos.encoded(shots(*lengths)), **spec) == expected


def test_each_refusal_has_its_reason():
    short, choppy = videos.encoded(shots(8, 8)), videos.encoded(shots(12, 12, 12))
    assert refusal(placed, short).args == ("too_short", "it has 1.00 s, and 17 frames at 16 fps need 1.06 s")
    assert refusal(placed, choppy).reason == "no_long_shot"
    assert refusal(placed, choppy, (0.5, 1.0)).reason == "too_short"
    assert refusal(placed, choppy, (3, 9)).reason == "outside_video"
    with opened(short) as control:
        assert refusal(take_clip, control, Clip(0, 17, 16, 16), str, lambda _: []).reason == "too_short"


def plain_choice(lengths, source_fps, fps, allowed, stretch):
    """For `chunk`: the numbers of each clip's frames, with all of the video at hand and in whole numbers."""
    clips, inside = [], range(*stretch)
    halves = min(2 * sum(lengths) - 1, 2 * stretch[1] - 0.002 * source_fps)  # of a frame, up to the last moment
    usual, early = ({x for x in allowed if 2 * (x - 1) * source_fps <= (halves + lead) * fps} for lead in (0, 1))
    starts_early = stretch[0] == 0 and source_fps > fps and early != usual
    for low, high in itertools.pairwise(itertools.accumulate(lengths, initial=0)):
        shot = [number for number in range(low, high) if number in inside]
        shown = []
        for moment in itertools.count() if shot else ():
            lead = fps if starts_early and not low else 0
            nearest = shot[0] + max(2 * moment * source_fps - lead + fps - 1, 0) // (2 * fps)
            if nearest > shot[-1]:
                break
            shown.append(nearest)
        while fitting := [length for length in allowed if length <= len(shown)]:
            clips.append(shown[: max(fitting)])
            del shown[: max(fitting)]
    return clips


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 40))])
def test_the_choice_against_a_plain_model(seed):
    dice = random.Random(seed)
    lengths, source_fps = [dice.randint(8, 60) for _ in range(dice.randint(1, 4))], dice.choice([8, 16, 24, 25, 30, 60])
    data = videos.encoded(shots(*lengths, speed=0.5), source_fps, dice.choice(["mp4", "matroska"]), options={"g": "15"})
    shot_of = np.repeat(np.arange(len(lengths)), lengths)

    def chosen(placement):
        spec = {"frames": allowed, "fps": fps, "clips": placement}
        seconds = [round(number / source_fps, 3) for number in stretch]
        try:
            taken = clips_of(data, seconds, lambda frame: round(frame.time * source_fps), lambda n: [0, n // 2], **spec)
        except Rejected as error:
            assert error.reason in ("too_short", "no_long_shot")
            return []
        for one in taken:
            kept = {place: round(frame.time * source_fps) for place, frame in one.kept.items()}
            assert kept == {place: one.frames[place] for place in (0, one.clip.frames // 2)}
            assert len(set(shot_of[one.frames])) == 1 and stretch[0] <= one.frames[0] <= one.frames[-1] < stretch[1]
            assert one.clip.frames in allowed and one.repeated == len(one.frames) - len(set(one.frames))
        for one, following in itertools.pairwise(taken):
            assert one.clip.start + (one.clip.frames - 1) / fps < following.clip.start
        return [one.frames for one in taken]

    for _ in range(3):
        fps, allowed = dice.choice([8, 16, 24]), dice.sample([2, 5, 9, 17, 33], dice.randint(1, 3))
        stretch = dice.choice([(0, sum(lengths)), sorted(dice.sample(range(sum(lengths)), 2))])
        expected = plain_choice(lengths, source_fps, fps, allowed, stretch)
        assert chosen("chunk") == expected
        assert chosen("head") == expected[:1]
        assert bool(expected) <= len(chosen("middle")) <= 1
        assert bool(expected) <= len(chosen(3)) <= 3


def cuts_in(frames):
    with opened(videos.encoded(frames, 24)) as video:
        return [at for at, (_, is_cut) in enumerate(with_cuts(video.frames())) if is_cut]


def pan(steps, seed=0):
    blocks = np.random.default_rng(seed).integers(30, 226, (8, 200, 3), np.uint8).repeat(8, 0).repeat(8, 1)
    return np.stack([blocks[:, left : left + 64] for left in np.cumsum(steps)])


def with_flash(frames, length, gain):
    lit = frames.astype(int)
    lit[20 : 20 + length] += gain
    return lit.clip(0, 255).astype(np.uint8)


FOOTAGE = {
    "cuts": (lambda: shots(20, 3, 20, 1, 20), [20, 23, 43, 44]),
    "dark shots": (lambda: shots(20, 20) // 8, [20]),
    "black": (lambda: shots(40) * (np.arange(40) < 20)[:, None, None, None].astype(np.uint8), [20]),
    "a cut between two pans": (lambda: np.concatenate([pan([2] * 20), pan([2] * 20, 1)]), [20]),
    "wide bars": (lambda: np.pad(shots(20, 20) // 2 + 100, [(0, 0), (0, 0), (34, 34), (0, 0)]), [20]),
    "dark shots between bars": (lambda: np.pad(shots(20, 20) // 8, [(0, 0), (0, 0), (34, 34), (0, 0)]), [20]),
    "a jerk between bars": (lambda: np.pad(pan([0] * 20 + [6] + [0] * 19), [(0, 0), (0, 0), (68, 68), (0, 0)]), []),
    "fast motion": (lambda: shots(40, speed=12), []),
    "a sudden pan": (lambda: pan([0] * 15 + [20] * 10 + [0] * 15), []),
    "a jerk": (lambda: pan([0] * 20 + [4] + [0] * 19), []),
    "a flash": (lambda: with_flash(shots(40), 1, 70), []),
    "a blinding flash": (lambda: with_flash(shots(40), 3, 255), []),
    "a light that stays on": (lambda: with_flash(shots(40) // 2, 20, 80), []),
    "held drawings": (lambda: shots(14, speed=12).repeat(3, 0), []),
}


@pytest.mark.parametrize("name", FOOTAGE)
def test_what_is_a_cut(name):
    make, expected = FOOTAGE[name]
    assert cuts_in(make()) == expected


def test_motion_follows_the_speed_and_not_the_size_or_the_rate():
    def motion(speed, size=(96, 64), fps=16):
        data = videos.encoded(videos.scene(0, 2 * fps, size, speed * 16 / fps), fps)
        return clips_of(data, render=str, frames=17, fps=16)[0].motion

    usual = motion(1)
    assert motion(0) < 0.05 * usual
    assert [motion(2) / 2, motion(1, (192, 128)), motion(1, fps=32)] == pytest.approx([usual] * 3, rel=0.1)
