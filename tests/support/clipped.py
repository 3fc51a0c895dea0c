"""Short ways to the video reader, from a file's bytes."""

import io

import numpy as np
import pytest
import videos

from wdsprep.errors import Rejected
from wdsprep.limits import Limits
from wdsprep.media.video.clips import choose_clips
from wdsprep.media.video.reading import Video
from wdsprep.media.video.spec import VideoSpec


def opened(data, **limits):
    return Video(io.BytesIO(data), Limits(**limits))


def whole(frame):
    return frame.whole()


def number(frame):
    return videos.number_of(frame.whole())


def all_frames(data, **limits):
    with opened(data, **limits) as video:
        return np.stack([frame.whole() for frame in video.frames()])


def clips_of(data, stretch=(0, None), render=whole, kept=lambda length: [], **spec):
    with opened(data) as video:
        return list(choose_clips(video, VideoSpec(**spec), stretch, render, kept))


def refusal(function, *arguments, **options):
    with pytest.raises(Rejected) as caught:
        function(*arguments, **options)
    return caught.value


def distance(one, other):
    """The mean, in levels of 255."""
    assert np.shape(one) == np.shape(other)
    return np.abs(np.asarray(one, float) - other).mean()
