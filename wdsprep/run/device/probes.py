"""The few inputs on which the models are checked and raced at the start. No model runs unchecked."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

from wdsprep.encoders.base import Encoder, Rows
from wdsprep.media.images.spec import View
from wdsprep.run.device.engine import has_input
from wdsprep.run.device.reference import Probe

SAMPLES_IN_A_PROBE = 3
_CAPTIONS, _NAMES = ["Soft patches of colour."], ["a made-up sample"]
_SEEDS: list[tuple[int, ...]] = [(0, 0, 0)]


def _made_up_picture(view: View) -> np.ndarray:
    coarse = Image.fromarray(np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8))
    return np.array(coarse.resize(next(iter(view.spec.sizes), (256, 256)), Image.Resampling.BICUBIC))


def _made_up_probe(encoders: Sequence[Encoder]) -> Probe:
    tensors = {}
    for encoder in encoders:
        size, images = (256, 256), []
        if encoder.view:
            images = [_made_up_picture(encoder.view)]
            size = images[0].shape[1], images[0].shape[0]
            if encoder.sees_whole_pictures:
                images = list(map(encoder.from_whole_picture, images))
            else:
                tensors[encoder.view.tensor] = np.stack(images)
        pictures = {view.name: images for view in encoder.views}
        tensors |= encoder.prepare(Rows(size, _CAPTIONS, _SEEDS, images, _NAMES, pictures=pictures)).tensors
    return tensors


def _with_every_input(probe: Probe, encoders: Sequence[Encoder]) -> Probe:
    """The first samples may lack an optional view, or need no text encoder. Its model must be checked all the same."""
    lacking = [encoder for encoder in encoders if not has_input(encoder, probe)]
    count = len(next(iter(probe.values()), [0]))
    return {**{name: np.repeat(x, count, 0) for name, x in _made_up_probe(lacking).items()}, **probe}


def shared_probes(first_samples: Sequence[Probe], encoders: Sequence[Encoder], views: Sequence[View]) -> list[Probe]:
    """For those of the encoders that take no clips. They leave out the clips of `views`, which are large."""
    others = [encoder for encoder in encoders if not encoder.takes_clips]
    clips = {view.tensor for view in views if view.has_time}
    clips_inputs = tuple(f"{encoder.name}/" for encoder in encoders if encoder.takes_clips)
    probes = [
        {name: x for name, x in samples.items() if name not in clips and not name.startswith(clips_inputs)}
        for samples in first_samples or [{}]
    ]
    return [_with_every_input(probe, others) for probe in probes]


def _panned(clip: np.ndarray, frames: int) -> np.ndarray:
    """A still or a clip that is too short, made longer. It must move, or a frame in the wrong place would not show."""
    step = max(1, clip.shape[2] // 32)
    return np.stack([np.roll(clip[n % len(clip)], n * step, axis=1) for n in range(frames)])


def clip_probe(first_samples: Sequence[Probe], encoder: Encoder, is_slow: bool) -> Probe:
    """The start of one clip, since a whole one may cost as much as a hundred stills.

    A slow device gets only a strip from its middle, so that the check takes about as long as for stills.
    """
    view = encoder.view
    assert view and view.video
    found = [np.asarray(samples[view.tensor])[0] for samples in first_samples if view.tensor in samples]
    clip = max(found or [_made_up_picture(view)[None]], key=len)
    frames = min(encoder.frames_to_check, view.video.longest)
    clip = clip[:frames] if len(clip) >= frames else _panned(clip, frames)
    _, height, width, _ = clip.shape
    if is_slow:
        cells = max(2, math.ceil(height / encoder.multiple * SAMPLES_IN_A_PROBE / frames))
        rows = min(height, cells * encoder.multiple)
        clip, height = clip[:, (height - rows) // 2 :][:, :rows], rows
    inputs = encoder.prepare(Rows((width, height), _CAPTIONS, _SEEDS, [clip], _NAMES, frames=frames))
    return {view.tensor: np.array(clip[None]), **inputs.tensors}


def probes_in_a_clip(probe: Probe, view: View) -> float:
    """How many times the voxels of its `clip_probe` a whole clip has."""
    assert view.video
    return view.video.longest * math.prod(view.spec.size) / math.prod(probe[view.tensor].shape[1:4])
