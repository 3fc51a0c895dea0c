"""Small sets of captioned videos whose frames are known to the last level, for the tests of video pipelines."""

import kit
import numpy as np
import videos

SIZE, FRAMES = (96, 64), 17
CAPTIONS = ["a cat", 'A SIGN THAT SAYS "OPEN", cafÃ© &amp; 你好', "a very long caption about a red fox, " * 140]
RATES = {"Wan 2.2 5B": 24, "HunyuanVideo": 24, "CogVideoX 1.5": 16, "CogVideoX": 8, "Wan": 16}  # by a name's start
LTX_RATES = 24, 30000 / 1001, 12
FIELDS = {"image.size": SIZE, "image.buckets": False, "video.frames": FRAMES}


def rate_of(model, number):
    """What the published model plays. LTX takes any."""
    return next((rate for name, rate in RATES.items() if model.startswith(name)), LTX_RATES[number % 3])


def frames_of(number, size=SIZE):
    """With grain, or a wrong way to resize the first frame would not show."""
    grain = np.random.default_rng(number).integers(-8, 9, (size[1], size[0], 3))
    return (videos.scene(number, FRAMES, size) + grain).clip(0, 255).astype(np.uint8)


def lossless(frames, fps):
    return videos.encoded(frames, fps, codec="libx264rgb", pix_fmt="rgb24", options={"qp": "0", "preset": "ultrafast"})


def write(folder, model, captions=CAPTIONS, size=SIZE):
    """Video N has the caption N, and the rate that keeps all its frames."""
    files = {f"{n}.mp4": lossless(frames_of(n, size), rate_of(model, n)) for n in range(len(captions))}
    return kit.write_files(folder, files | {f"{n}.txt": caption for n, caption in enumerate(captions)})
