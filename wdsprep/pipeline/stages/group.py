"""Gathers samples of one shape into batches, while their pictures are still compressed."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from wdsprep.pipeline.stages.items import Group, Quota, Selected
from wdsprep.records import Shape, Skip

_MAX_WAITING_BYTES = 256 * 2**20
_SKIPS_PER_MESSAGE = 500

Sizes = tuple[Shape, ...]


class _Buckets:
    def __init__(self) -> None:
        self.waiting: dict[Sizes, list[Selected]] = defaultdict(list)
        self.skips: list[Skip] = []
        self.count = self.held_bytes = self._ever_added = 0
        self._share_read = 0.0

    def add(self, item: Selected) -> None:
        self.waiting[item.sizes].append(item)
        self.count += 1
        self._ever_added += 1
        self.held_bytes += item.held_bytes
        self._share_read = item.sample.progress

    def take(self, sizes: Sizes = ()) -> Group:
        """One bucket's samples, and all skips so far."""
        samples, skips, self.skips = self.waiting.pop(sizes, []), self.skips, []
        self.count -= len(samples)
        self.held_bytes -= sum(item.held_bytes for item in samples)
        share_waiting = self.count / max(1, self._ever_added)
        return Group(samples, skips, self._share_read * (1 - share_waiting))

    def heaviest(self) -> Sizes:
        return max(self.waiting, key=lambda sizes: sum(item.held_bytes for item in self.waiting[sizes]))


def group(items: Iterable[Selected | Skip], batch_size: Callable[[Shape], int], quota: Quota) -> Iterator[Group]:
    """`batch_size` takes the shape of the main view."""
    buckets = _Buckets()
    for item in items:
        if isinstance(item, Skip):
            buckets.skips.append(item)
            if len(buckets.skips) >= _SKIPS_PER_MESSAGE:
                yield buckets.take()
            continue
        buckets.add(item)
        if quota.is_filled_by(buckets.count):  # only decoding tells whether these are enough
            yield from map(buckets.take, list(buckets.waiting))
        elif len(buckets.waiting[item.sizes]) == batch_size(item.sizes[0]):
            yield buckets.take(item.sizes)
        elif buckets.held_bytes > _MAX_WAITING_BYTES:
            yield buckets.take(buckets.heaviest())
    yield from map(buckets.take, list(buckets.waiting))
    if buckets.skips:
        yield buckets.take()
