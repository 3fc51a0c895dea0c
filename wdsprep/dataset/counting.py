"""What a receipt and a manifest say of a shard. All of it follows from the indexes of its tars."""

from collections.abc import Iterator, Sequence

from wdsprep.dataset.columns import Column
from wdsprep.dataset.index import TarIndex, joined_sizes
from wdsprep.dataset.manifest import GroupTar, Shard
from wdsprep.dataset.view_sizes import count_showings, count_view_buckets


def count_missing(columns: Sequence[Column], indexes: Sequence[TarIndex]) -> dict[str, int]:
    def empty_members(index: TarIndex) -> Iterator[tuple[str, int]]:
        return zip(index.members, (index.lengths == 0).sum(0).tolist(), strict=True)

    empty = {member: count for index in indexes for member, count in empty_members(index)}
    return {column.name: empty[column.member] for column in columns if column.needs_a_value and empty[column.member]}


def with_groups(
    own: Shard, groups: dict[str, GroupTar], columns: Sequence[Column], indexes: Sequence[TarIndex]
) -> Shard:
    """Counts again what depends on all of a shard's columns. The first index is that of the shard itself."""
    sizes = joined_sizes(columns, indexes)
    counts = {
        "view_buckets": count_view_buckets(sizes),
        "showings": count_showings(sizes, indexes[0].repeats),
        "missing": count_missing(columns, indexes),
    }
    return own.model_copy(update=counts | {"groups": groups})


def as_group_tar(tar: Shard) -> GroupTar:
    return GroupTar(bytes=tar.bytes, sha256=tar.sha256, index_digest=tar.index_digest)
