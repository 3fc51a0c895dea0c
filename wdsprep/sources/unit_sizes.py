"""How many videos make a unit. A clip costs a hundred times what a picture does."""

from wdsprep.sources.base import Context, Listing

ROWS_OF_ONE_VIDEO = 32  # so many stay in one unit, where the video is fetched and hashed once
_SIZES = {100: 1, 1000: 4, 10_000: 16, 100_000: 64}  # by the most videos of a job
_LARGEST = 250


def videos_per_unit(count: int, context: Context, listing: Listing) -> int:
    """Of a source with so many. The job's other sources are taken to be like it."""
    total = count * max(1, len(listing.named))
    return context.spec.unit_size or next((size for most, size in _SIZES.items() if total <= most), _LARGEST)
