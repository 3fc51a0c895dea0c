"""Reads single samples from the server, by range, while their shards are still on the way.

Only a whole shard has a checksum. So an early read is first held against the tar's own headers, and is compared with
the checked shard when that has arrived. If they differ, training stops with an error.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from xxhash import xxh3_64_intdigest

from wdsprep.dataset.files import Span
from wdsprep.dataset.reader import RawSample, Store
from wdsprep.dataset.remote.cache import CachedFiles
from wdsprep.dataset.remote.parallel import in_parallel
from wdsprep.storage import tar

_REQUESTS = 16  # at once

Wanted = tuple[int, int, Sequence[str]]  # a shard, a row, and the names of columns


class EarlyReads:
    def __init__(self, store: Store, files: CachedFiles) -> None:
        self._store, self._files = store, files
        self.unconfirmed: defaultdict[int, list[tuple[Span, int]]] = defaultdict(list)  # by shard, with their hashes

    def fetch_tables(self, shards: Sequence[int]) -> bool:
        return self._store.fetch_tables(shards, _REQUESTS)

    def _fetch(self, request: tuple[int, Span]) -> bytes:
        shard, (start, size) = request
        return self._files.read_single(self._store.shards[shard], start, start + size) or b""

    def _cut(self, data: bytes, spans: Sequence[Span], names: Sequence[str]) -> RawSample | None:
        """None unless each member lies whole behind its own header. `data` begins with the sample's key."""
        key, start, members = data[: tar.BLOCK].partition(b".")[0], spans[0][0], []
        for name, (offset, size) in zip(names, spans[1:], strict=True):
            at = offset - start
            header = tar.header(b"%b.%b" % (key, self._store.columns[name].member.encode()), size)
            if data[at - tar.BLOCK : at] != header or at + size > len(data):
                return None
            members.append(data[at : at + size])
        return key.decode("ascii", "replace"), members

    def read(self, wanted: Sequence[Wanted]) -> list[RawSample] | None:
        """None if the server has a quota, does not give ranges, or gives something else than was asked for."""
        spans = [self._store.spans(*each) for each in wanted]
        requests = []
        for (shard, _, _), places in zip(wanted, spans, strict=True):
            start, stop = places[0][0], sum(max(places))
            requests.append((shard, (start, stop - start)))
        answers = in_parallel(self._fetch, requests, _REQUESTS, f"reading samples from {self._files.url}")
        samples = []
        for (_, _, names), places, data in zip(wanted, spans, answers, strict=True):
            sample = self._cut(data, places, names)
            if sample is None:
                return None
            samples.append(sample)
        for (shard, span), data in zip(requests, answers, strict=True):
            self.unconfirmed[shard].append((span, xxh3_64_intdigest(data)))
        return samples

    def confirm(self, shards: Iterable[int]) -> None:
        """Compares what was read early from these shards with their checked copies."""
        for shard in shards:
            entry = self._store.shards[shard]
            for span, digest in self.unconfirmed[shard]:
                (data,) = self._files.pieces(entry, [span])
                if xxh3_64_intdigest(data) != digest:
                    del self.unconfirmed[shard]
                    raise OSError(
                        f"the server sent a wrong sample from {self._files.url}/{entry.name}, and a batch has used it; "
                        "go back to a checkpoint from before this run, and look for a faulty proxy or mirror"
                    )
            del self.unconfirmed[shard]
