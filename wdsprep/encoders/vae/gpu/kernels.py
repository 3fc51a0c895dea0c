"""The Triton kernels: all that the VAE's encoder does between its convolutions and matrix products.

Activations are contiguous [images, pixels, channels]. Every kernel computes in fp32, whatever it loads.

Only a model's own widths are compile-time constants. Sizes and counts are run-time arguments, and are kept
from Triton's specialisation, so one compilation serves every bucket and batch size. No two programs write
the same address, so there are no atomics, and the same input always gives the same bytes.
"""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(not isinstance(tl.sum, triton.runtime.JITFunction))


@triton.jit
def _rounded(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Converts fp32 to `dtype`. Triton's interpreter cuts bf16 off where a GPU rounds it, so it is helped."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16
        x = tl.where(x == x, nearest_even.to(tl.float32, bitcast=True), x)
    return x.to(dtype)


@triton.jit
def _offsets(pixels: tl.tensor, pixel: tl.tensor, channel: tl.tensor, CHANNELS: tl.constexpr) -> tl.tensor:
    """Where a tile of this program's image lies. A batch may hold more than 2^31 values, so this is 64-bit."""
    image = tl.program_id(2).to(tl.int64)
    return (image * pixels + pixel)[:, None] * CHANNELS + channel[None, :]


@triton.jit(do_not_specialize=["pixels", "chunk_pixels"])
def add_and_measure(
    x: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    means: tl.tensor,
    squares: tl.tensor,
    pixels: tl.tensor,
    chunk_pixels: tl.tensor,
    CHANNELS: tl.constexpr,
    HAS_RESIDUAL: tl.constexpr,
    TILE_PIXELS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> None:
    """Finds each channel's mean and its sum of squared deviations, in one chunk of one image.

    With a residual, `x` is first replaced by `x + bias + residual`. Without one, `x` is only read.

    Every place in the tile runs Welford's update on the values that pass through it. Unlike a sum of squares,
    that loses nothing when the mean is far above the deviation.
    """
    chunk = tl.program_id(0)
    channel = tl.program_id(1) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)
    is_channel = channel < CHANNELS
    first = chunk * chunk_pixels
    last = tl.minimum(first + chunk_pixels, pixels)
    if HAS_RESIDUAL:
        biases = tl.load(bias + channel, is_channel, 0.0)

    count = tl.zeros([TILE_PIXELS, 1], tl.float32)
    mean = tl.zeros([TILE_PIXELS, TILE_CHANNELS], tl.float32)
    square = tl.zeros([TILE_PIXELS, TILE_CHANNELS], tl.float32)
    start = first
    while start < last:
        pixel = start + tl.arange(0, TILE_PIXELS)
        is_pixel = (pixel < last)[:, None]
        inside = is_pixel & is_channel[None, :]
        at = _offsets(pixels, pixel, channel, CHANNELS)
        values = tl.load(x + at, inside, 0.0).to(tl.float32)
        if HAS_RESIDUAL:
            values += biases[None, :] + tl.load(residual + at, inside, 0.0).to(tl.float32)
            stored = _rounded(values, x.dtype.element_ty)
            tl.store(x + at, stored, inside)
            values = stored.to(tl.float32)
        count += is_pixel.to(tl.float32)
        step = tl.where(inside, values - mean, 0.0)
        mean += step * (1.0 / tl.maximum(count, 1.0))
        square += step * (values - mean)
        start += TILE_PIXELS

    chunk_mean = tl.sum(count * mean, 0) / (last - first)
    apart = mean - chunk_mean[None, :]
    chunk_square = tl.sum(square + count * apart * apart, 0)
    row = tl.program_id(2).to(tl.int64) * tl.num_programs(0) + chunk
    tl.store(means + row * CHANNELS + channel, chunk_mean, is_channel)
    tl.store(squares + row * CHANNELS + channel, chunk_square, is_channel)


@triton.jit(do_not_specialize=["pixels", "chunk_pixels"])
def combine_statistics(
    means: tl.tensor,
    squares: tl.tensor,
    owed_bias: tl.tensor,
    gamma: tl.tensor,
    centres: tl.tensor,
    scales: tl.tensor,
    pixels: tl.tensor,
    chunk_pixels: tl.tensor,
    epsilon: tl.tensor,
    CHANNELS: tl.constexpr,
    GROUP_CHANNELS: tl.constexpr,
    TILE_CHUNKS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> None:
    """Turns the chunks' statistics for one group of one image into a centre and a scale for each channel.

    `owed_bias` is what the measured tensor still lacks. GroupNorm of the tensor with that bias is
    `(x - centre) * scale + beta`.
    """
    image = tl.program_id(1).to(tl.int64)
    row = tl.arange(0, TILE_CHUNKS)[:, None]
    place = tl.broadcast_to(tl.arange(0, TILE_CHANNELS)[None, :], (TILE_CHUNKS, TILE_CHANNELS))
    is_channel = place < GROUP_CHANNELS
    channel = tl.program_id(0) * GROUP_CHANNELS + place
    biases = tl.load(owed_bias + channel, is_channel, 0.0)
    chunks = (pixels + chunk_pixels - 1) // chunk_pixels

    # Chan's update, which is Welford's for whole chunks.
    count = tl.zeros([TILE_CHUNKS, TILE_CHANNELS], tl.float32)
    mean = tl.zeros([TILE_CHUNKS, TILE_CHANNELS], tl.float32)
    square = tl.zeros([TILE_CHUNKS, TILE_CHANNELS], tl.float32)
    start = 0
    while start < chunks:
        chunk = start + row
        inside = (chunk < chunks) & is_channel
        at = (image * chunks + chunk) * CHANNELS + channel
        size = tl.minimum(chunk_pixels, pixels - chunk * chunk_pixels).to(tl.float32)
        weight = tl.where(inside, size, 0.0)
        step = tl.load(means + at, inside, 0.0) + biases - mean
        share = weight / tl.maximum(count + weight, 1.0)
        square += tl.load(squares + at, inside, 0.0) + step * share * count * step
        mean += step * share
        count += weight
        start += TILE_CHUNKS

    total = pixels.to(tl.float32) * GROUP_CHANNELS
    group_mean = tl.sum(count * mean) / total
    apart = mean - group_mean
    variance = tl.sum(square + count * apart * apart) / total
    in_first_row = (row == 0) & is_channel
    gammas = tl.load(gamma + channel, in_first_row, 0.0)
    tl.store(centres + image * CHANNELS + channel, group_mean - biases, in_first_row)
    tl.store(scales + image * CHANNELS + channel, gammas / tl.sqrt_rn(variance + epsilon), in_first_row)


@triton.jit(do_not_specialize=["pixels"])
def normalize(
    x: tl.tensor,
    centres: tl.tensor,
    scales: tl.tensor,
    beta: tl.tensor,
    out: tl.tensor,
    pixels: tl.tensor,
    CHANNELS: tl.constexpr,
    SILU: tl.constexpr,
    TILE_PIXELS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> None:
    """Applies GroupNorm, and SiLU if asked, to one tile."""
    pixel = tl.program_id(0) * TILE_PIXELS + tl.arange(0, TILE_PIXELS)
    channel = tl.program_id(1) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)
    is_channel = channel < CHANNELS
    inside = (pixel < pixels)[:, None] & is_channel[None, :]
    at = _offsets(pixels, pixel, channel, CHANNELS)
    own = tl.program_id(2).to(tl.int64) * CHANNELS + channel

    values = tl.load(x + at, inside, 0.0).to(tl.float32)
    values -= tl.load(centres + own, is_channel, 0.0)[None, :]
    values *= tl.load(scales + own, is_channel, 0.0)[None, :]
    values += tl.load(beta + channel, is_channel, 0.0)[None, :]
    if SILU:
        values /= 1.0 + tl.exp(-values)
    tl.store(out + at, _rounded(values, out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["pixels"])
def add_and_rms_normalize(
    x: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    pixels: tl.tensor,
    shortest_length: tl.tensor,
    CHANNELS: tl.constexpr,
    HAS_RESIDUAL: tl.constexpr,
    SILU: tl.constexpr,
    TILE_PIXELS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Writes the RMS norm of `x + bias + residual`, and SiLU if asked, for all channels of a few pixels.

    With a residual, `x` is also replaced by that sum. Without one, `x` is only read.

    The norm looks at one pixel at a time, so `pixels` counts those of all images and all frames. A tile's sides are
    powers of two, so a width such as 96 takes several tiles. They stay in registers, and nothing is read twice.
    """
    pixel = tl.program_id(0).to(tl.int64) * TILE_PIXELS + tl.arange(0, TILE_PIXELS)[:, None]
    place = tl.arange(0, TILE_CHANNELS)[None, :]

    sums = ()  # type: tuple[tl.tensor, ...]
    squares = tl.zeros([TILE_PIXELS, TILE_CHANNELS], tl.float32)
    for tile in tl.static_range(TILES):
        channel = tile * TILE_CHANNELS + place
        at, inside = pixel * CHANNELS + channel, (pixel < pixels) & (channel < CHANNELS)
        values = tl.load(x + at, inside, 0.0).to(tl.float32) + tl.load(bias + channel, channel < CHANNELS, 0.0)
        if HAS_RESIDUAL:
            values += tl.load(residual + at, inside, 0.0).to(tl.float32)
        squares += values * values
        sums += (values,)
    inverse_length = 1.0 / tl.maximum(tl.sqrt_rn(tl.sum(squares, 1)), shortest_length)[:, None]

    for tile in tl.static_range(TILES):
        channel = tile * TILE_CHANNELS + place
        at, inside = pixel * CHANNELS + channel, (pixel < pixels) & (channel < CHANNELS)
        if HAS_RESIDUAL:
            tl.store(x + at, _rounded(sums[tile], x.dtype.element_ty), inside)
        values = sums[tile] * inverse_length * tl.load(gain + channel, channel < CHANNELS, 0.0)
        if SILU:
            values /= 1.0 + tl.exp(-values)
        tl.store(out + at, _rounded(values, out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["height", "width"])
def add_and_pad(
    x: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    CHANNELS: tl.constexpr,
    TILE_PIXELS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Writes a few pixels of `x + bias + residual` into `out`, which has a further row and column of zeros."""
    padded_pixels = (height + 1) * (width + 1)
    pixel = tl.program_id(0) * TILE_PIXELS + tl.arange(0, TILE_PIXELS)
    row = pixel // (width + 1)
    column = pixel % (width + 1)
    for tile in tl.static_range(TILES):
        channel = tile * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)
        is_channel = channel < CHANNELS
        inside = ((row < height) & (column < width))[:, None] & is_channel[None, :]
        at = _offsets(height * width, row * width + column, channel, CHANNELS)

        values = tl.load(x + at, inside, 0.0).to(tl.float32)
        values += tl.load(bias + channel, is_channel, 0.0)[None, :] + tl.load(residual + at, inside, 0.0).to(tl.float32)
        tl.store(
            out + _offsets(padded_pixels, pixel, channel, CHANNELS),
            _rounded(tl.where(inside, values, 0.0), out.dtype.element_ty),
            (pixel < padded_pixels)[:, None] & is_channel[None, :],
        )


@triton.jit(do_not_specialize=["rows", "keys"])
def softmax(
    scores: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    keys: tl.tensor,
    scale: tl.tensor,
    gain: tl.tensor,
    ALIGNMENT: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    """Writes `gain * softmax(scale * scores)` for a few rows. Rows are padded to a multiple of ALIGNMENT."""
    row = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    row = tl.minimum(row, rows - 1)[:, None]  # the last program computes the last row more than once
    length = (keys + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT

    highest = tl.full([TILE_ROWS], float("-inf"), tl.float32)
    total = tl.zeros([TILE_ROWS], tl.float32)
    tile = 0
    while tile * TILE_KEYS < length:
        key = (tile * TILE_KEYS + tl.arange(0, TILE_KEYS))[None, :]
        values = tl.where(key < keys, tl.load(scores + row * length + key, key < length, 0.0) * scale, float("-inf"))
        higher = tl.maximum(highest, tl.max(values, 1))
        total = total * tl.exp(highest - higher) + tl.sum(tl.exp(values - higher[:, None]), 1)
        highest = higher
        tile += 1

    tile = 0
    while tile * TILE_KEYS < length:
        key = (tile * TILE_KEYS + tl.arange(0, TILE_KEYS))[None, :]
        values = tl.where(key < keys, tl.load(scores + row * length + key, key < length, 0.0) * scale, float("-inf"))
        weights = tl.exp(values - highest[:, None]) * (gain / total)[:, None]
        tl.store(out + row * length + key, _rounded(weights, out.dtype.element_ty), key < length)
        tile += 1
