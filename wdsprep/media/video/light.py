"""HDR and wide gamuts, to the range and the primaries of sRGB. Curves and primaries have ITU-T H.273's numbers."""

import functools

import numpy as np

_PQ, _HLG = HDR_CURVES = 16, 18
_BT2020, _DCI_P3, _DISPLAY_P3 = 9, 11, 12
_FROM_P3 = (1.22494, -0.22494, 0.0), (-0.04206, 1.04206, 0.0), (-0.01964, -0.07864, 1.09828)
# From linear light in those primaries to linear light in sRGB's.
WIDE_PRIMARIES = {
    _BT2020: ((1.66049, -0.58764, -0.07285), (-0.12455, 1.1329, -0.00835), (-0.01815, -0.10058, 1.11873)),
    _DCI_P3: _FROM_P3,
    _DISPLAY_P3: _FROM_P3,
}
_NO_PRIMARIES = 2
_LUMINANCE = 0.2627, 0.678, 0.0593  # of BT.2020's primaries
_GAMMA = 2.4  # of a display for standard video, whose levels everything else here is left in
_WHITE_NITS, _PEAK_NITS = 203, 1000  # a sheet of paper in HDR, and the brightest light that stays apart from white
_PEAK = _PEAK_NITS / _WHITE_NITS
_KNEE = 0.5  # light up to this share of white is kept as it is


@functools.cache
def _linear(curve: int) -> np.ndarray:
    """The light of each 16-bit level. White is 1, except for HLG, where the peak is."""
    level = np.linspace(0, 1, 2**16)
    if curve == _PQ:
        root = level ** (1 / 78.84375)
        nits = 10_000 * (np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)
        light = nits / _WHITE_NITS
    elif curve == _HLG:
        light = np.where(level <= 0.5, level**2 / 3, (np.exp((level - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    else:
        light = level**_GAMMA
    return light.astype(np.float32)


def _mixed(planes: np.ndarray, weights: tuple[float, float, float]) -> np.ndarray:
    """A matrix product could round otherwise with another number of threads."""
    return planes[0] * weights[0] + planes[1] * weights[1] + planes[2] * weights[2]


def _compressed(planes: np.ndarray) -> np.ndarray:
    """A Möbius curve that leaves the knee with a slope of 1, and takes the peak to 1. Hues are kept."""
    brightest = np.maximum(planes.max(0), _KNEE)
    above, bend = brightest - _KNEE, 1 / (1 - _KNEE) - 1 / (_PEAK - _KNEE)
    return planes * ((_KNEE + above / (1 + bend * above)) / brightest)


def as_srgb(pixels: np.ndarray, curve: int, primaries: int) -> np.ndarray:
    """From uint16 [H, W, 3] to uint8."""
    planes = _linear(curve).take(pixels.transpose(2, 0, 1))
    if curve == _HLG:  # it records the scene's light, which a display gives more contrast
        planes *= _PEAK * _mixed(planes, _LUMINANCE) ** 0.2
    if matrix := WIDE_PRIMARIES.get(_BT2020 if primaries == _NO_PRIMARIES else primaries):
        planes = np.stack([_mixed(planes, row) for row in matrix])
    if curve in HDR_CURVES:
        planes = _compressed(planes)
    levels = 255 * np.clip(planes, 0, 1) ** (1 / _GAMMA) + 0.5
    return np.stack(list(levels.astype(np.uint8)), -1)
