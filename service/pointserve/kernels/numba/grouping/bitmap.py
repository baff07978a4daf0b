"""Finding unique keys: with a bitmap where they are dense enough, and else by sorting."""

from itertools import accumulate

import numpy as np

from pointserve.core.arrays import Array
from pointserve.core.run import Run
from pointserve.core.tiling import ceil_div, choose_tile_size
from pointserve.kernels.numba.jit import kernel
from pointserve.kernels.numba.jit.simd import count_bits, find_lowest_bit, load, store
from pointserve.operators.grouping.primitives.keys import sort_keys

# The time of a pass that loads and stores once per key.
NS_PER_KEY = 1.0

_WORD_SHIFT = 6
_WORD_BITS = 1 << _WORD_SHIFT
_BIT_MASK = _WORD_BITS - 1
# Scanning up to this many words of a bitmap per key is faster than another level, or than sorting.
_MAX_WORDS_PER_KEY = 1
# So many words take less time than the fixed cost of another level.
_FREE_WORD_COUNT = 4096
# Clearing and merging bitmaps vectorizes, so the threads together may have more words per key.
_MAX_PRIVATE_WORDS_PER_KEY = 4
# The set bits that one iteration extracts. Fewer iterations mean fewer mispredicted branches.
_UNROLLED_BITS = 4
_NS_PER_MERGED_WORD, _NS_PER_LISTED_WORD = 0.25, 4.0
# Each level divides the words of the first bitmap by 64. Beyond this, sorting is faster.
_MAX_LEVEL_COUNT = 3
_NO_WORDS, _NO_RANKS = np.empty(0, np.int64), np.empty(0, np.int32)


def find_unique_keys(run: Run, keys: Array, span: int, ranks: Array | None = None) -> Array:
    """Return the unique keys other than -1, ascending. This may overwrite `keys`.

    `ranks` receives each key's index in the result, or -1.

    A sparse bitmap has several levels. Each finds the words of the next one that are in use, and
    replaces the keys' high bits by their word's rank among those.
    """
    if not len(keys):
        return keys
    shift, max_word_count = 0, _MAX_WORDS_PER_KEY * len(keys) + _FREE_WORD_COUNT
    while span >> shift + _WORD_SHIFT > max_word_count:
        shift += _WORD_SHIFT
    if shift >= _MAX_LEVEL_COUNT * _WORD_SHIFT:
        return _find_unique_by_sorting(run, keys, span, ranks)
    words, word_count = _NO_WORDS, (span >> shift + _WORD_SHIFT) + 1
    for level_shift in range(shift, -1, -_WORD_SHIFT):
        bitmaps = _mark_in_parts(run, keys, level_shift, word_count)
        words, word_ranks = _list_set_bits(run, bitmaps, words)
        if level_shift or ranks is not None:
            arguments = (level_shift, bitmaps[0], word_ranks, keys)
            target = _NO_RANKS if ranks is None else ranks
            run.distribute_tasks("rank", len(keys), 2 * NS_PER_KEY, _rank_keys, *arguments, target)
        word_count = max(len(words), 1)
    return words


def _mark_in_parts(run: Run, keys: Array, shift: int, word_count: int) -> Array:
    """Return a bitmap of `keys >> shift` for each thread's part of the keys."""
    max_part_count = min(run.thread_count, _MAX_PRIVATE_WORDS_PER_KEY * len(keys) // word_count)
    part_size = ceil_div(len(keys), max(max_part_count, 1))
    part_size = max(part_size, choose_tile_size(len(keys), NS_PER_KEY))
    bitmaps = run.empty((ceil_div(len(keys), part_size), word_count), np.int64)
    run.tiles("mark", len(keys), part_size, _mark_keys, part_size, keys, shift, bitmaps)
    return bitmaps


def _list_set_bits(run: Run, bitmaps: Array, words: Array) -> tuple[Array, Array]:
    """Merge `bitmaps` into the first. Return its set bits, and their number before each word.

    `words` holds the index that each word stands for, and is empty for the first level.
    """
    part_count, word_count = bitmaps.shape
    word_ns = _NS_PER_LISTED_WORD + part_count * _NS_PER_MERGED_WORD
    tile_size = choose_tile_size(word_count, word_ns)
    counts = run.tiles("merge", word_count, tile_size, _merge_bitmaps, bitmaps)
    offsets = np.array([0, *accumulate(counts)])
    bits, word_ranks = run.empty(int(offsets[-1]), np.int64), run.empty(word_count, np.int32)
    arguments = (tile_size, offsets, bitmaps[0], words, word_ranks, bits)
    run.tiles("list", word_count, tile_size, _list_bits, *arguments)
    return bits, word_ranks


def _find_unique_by_sorting(run: Run, keys: Array, span: int, ranks: Array | None) -> Array:
    ranks = run.empty(len(keys), np.int32) if ranks is None else ranks
    unique_keys = run.empty(len(keys), np.int64)
    run.reserve(len(keys), np.int64, copies=4)
    with run.one_tile("sort", len(keys)):
        keys, order = sort_keys(keys, span)
        return unique_keys[: _rank_sorted_keys(keys, order, unique_keys, ranks)]


@kernel
def _mark_keys(
    start: int, stop: int, part_size: int, keys: Array, shift: int, bitmaps: Array
) -> None:
    bitmap = bitmaps[start // part_size]
    for word_index in range(len(bitmap)):
        store(bitmap, word_index, 0)
    for row in range(start, stop):
        key = load(keys, row) >> shift
        if key >= 0:
            word_index = key >> _WORD_SHIFT
            store(bitmap, word_index, load(bitmap, word_index) | 1 << (key & _BIT_MASK))


@kernel
def _merge_bitmaps(start: int, stop: int, bitmaps: Array) -> int:
    """Merge the words `start:stop` into the first bitmap, and return their number of set bits."""
    for part in range(1, len(bitmaps)):
        for word_index in range(start, stop):
            word = load(bitmaps, part * bitmaps.shape[1] + word_index)
            store(bitmaps, word_index, load(bitmaps, word_index) | word)
    count = 0
    for word_index in range(start, stop):
        count += count_bits(load(bitmaps, word_index))
    return count


@kernel
def _list_bits(
    start: int,
    stop: int,
    tile_size: int,
    offsets: Array,
    bitmap: Array,
    words: Array,
    word_ranks: Array,
    bits: Array,
) -> None:
    count, stop_count = load(offsets, start // tile_size), load(offsets, start // tile_size + 1)
    for word_index in range(start, stop):
        word, target = load(bitmap, word_index), count
        first_bit = (load(words, word_index) if len(words) else word_index) << _WORD_SHIFT
        store(word_ranks, word_index, count)
        count += count_bits(word)
        while word:
            store(bits, target, first_bit + find_lowest_bit(word))
            word, target = word & word - 1, target + 1
            if target + _UNROLLED_BITS <= stop_count:  # The next word overwrites the excess.
                for _ in range(_UNROLLED_BITS - 1):
                    store(bits, target, first_bit + find_lowest_bit(word))
                    word, target = word & word - 1, target + 1


@kernel
def _rank_keys(
    start: int, stop: int, shift: int, bitmap: Array, word_ranks: Array, keys: Array, ranks: Array
) -> None:
    """Store the rank of each `key >> shift` in `ranks`, or with a shift, in the key's high bits."""
    for row in range(start, stop):
        key, rank = load(keys, row), -1
        if key >= 0:
            word_index, bit = key >> shift >> _WORD_SHIFT, key >> shift & _BIT_MASK
            lower_bits = load(bitmap, word_index) & (1 << bit) - 1
            rank = load(word_ranks, word_index) + count_bits(lower_bits)
        if shift:
            store(keys, row, rank << shift | key & (1 << shift) - 1)
        else:
            store(ranks, row, rank)


@kernel
def _rank_sorted_keys(keys: Array, order: Array, unique_keys: Array, ranks: Array) -> int:
    unique_count, previous_key = 0, -1
    for position in range(len(keys)):
        key = load(keys, position)
        store(unique_keys, unique_count, key)
        unique_count += key != previous_key
        previous_key = key
        store(ranks, load(order, position), unique_count - 1)
    return unique_count
