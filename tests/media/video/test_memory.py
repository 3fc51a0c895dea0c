import json
import subprocess
import sys

import pytest
import videos

# In a process of its own, and with no garbage collector, which would hide frames that are held in cycles.
PROGRAM = """
import gc, json, os, re, sys
from wdsprep.limits import Limits
from wdsprep.media.video.clips import choose_clips
from wdsprep.media.video.reading import Video
from wdsprep.media.video.spec import VideoSpec

def read(path):
    spec = VideoSpec(frames=(17, 49), fps=16, clips="chunk")
    with open(path, "rb") as file, Video(file, Limits()) as video:
        clips = choose_clips(video, spec, (0, None), lambda frame: frame.whole(), lambda length: [0, length // 2])
        return sum(taken.clip.frames for taken in clips)

def peak_after(*paths):
    frames = sum(map(read, paths))
    megabytes = int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) / 1024
    return frames, megabytes, len(os.listdir("/proc/self/fd")) + len(os.listdir("/proc/self/task"))

short, long = sys.argv[1:]
gc.disable()
print(json.dumps([peak_after(short), peak_after(long), peak_after(*[short] * 10)]))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_ten_times_the_length_or_ten_files_need_no_more_memory(tmp_path):
    there = videos.scene(0, 49, (320, 240))
    for name, rounds in ("short", 2), ("long", 20):
        data = videos.encoded([*there, *there[::-1]] * rounds, options={"preset": "ultrafast"})
        (tmp_path / name).write_bytes(videos.turned(data, 0, 1, -1, 0))  # so that each frame passes a filter too
    output = subprocess.check_output([sys.executable, "-c", PROGRAM, tmp_path / "short", tmp_path / "long"])
    frames, megabytes, handles = zip(*json.loads(output), strict=True)
    assert frames == (196, 1960, 1960)
    assert megabytes[-1] - megabytes[0] < 10  # the long one's frames have 450 MB
    assert len(set(handles)) == 1
