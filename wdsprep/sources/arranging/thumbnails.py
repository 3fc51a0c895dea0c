"""A picture that has a video's name is its thumbnail or its first frame, and no sample."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from wdsprep.sources.arranging.pairing import SampleFiles
from wdsprep.sources.names import has_video_suffix
from wdsprep.sources.spec import SourceSpec

THUMBNAIL = "thumbnail"


def beside_their_videos(mains: Collection[int], names: Sequence[str]) -> set[int]:
    """`a.jpg` and `a.mp4.jpg` beside `a.mp4`. They become files of that sample, which a view may name."""
    videos = {names[at] for at in mains if has_video_suffix(names[at])}
    stems = videos | {name.rpartition(".")[0] for name in videos}
    return (
        {at for at in mains if names[at] not in videos and names[at].rpartition(".")[0] in stems} if videos else set()
    )


def skip_those_elsewhere(groups: Sequence[SampleFiles], names: Sequence[str], spec: SourceSpec) -> None:
    """In a folder whose pictures mostly have the names of another's videos, unless they have captions of their own."""
    samples = [group for group in groups if not group.problem]
    videos = {x.key.rpartition("/")[2]: names[x.first] for x in samples if has_video_suffix(names[x.first])}
    by_folder = defaultdict(list)
    for group in samples if videos else ():
        by_folder[group.folder].append(group)
    for own in by_folder.values():
        pictures = [x for x in own if not (has_video_suffix(names[x.first]) or x.row or x.has_caption_file(spec))]
        namesakes = [x for x in pictures if x.key.rpartition("/")[2] in videos]
        for group in namesakes if 2 * len(namesakes) > len(own) else ():
            group.problem = THUMBNAIL, f"it has the name of {videos[group.key.rpartition('/')[2]]}"
