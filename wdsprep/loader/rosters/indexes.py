"""Goes through many shards' indexes without waiting for a server once for each."""

from collections.abc import Collection, Iterator, Sequence

from wdsprep.dataset.reader import Reader
from wdsprep.dataset.remote.parallel import in_parallel
from wdsprep.dataset.tar_reader import TarReader

_AT_ONCE = 16


def with_indexes(reader: Reader, numbers: Sequence[int | None], names: Collection[str] = ()) -> Iterator[int]:
    """The places in `numbers`. Each comes when that shard has the indexes that it takes to read those columns."""
    for start in range(0, len(numbers), _AT_ONCE):
        some = numbers[start : start + _AT_ONCE]
        if reader.files.is_remote:
            tars = [
                tar for x in some if x is not None for tar in reader.shard(x).tars_for(names) if not tar.loaded_index
            ]
            in_parallel(TarReader.find_index, tars, _AT_ONCE, f"fetching indexes from {reader.url}")
        yield from range(start, start + len(some))
