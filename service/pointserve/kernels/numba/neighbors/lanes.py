"""Vector operations across lanes: compaction, the minimum, and merging."""

from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic

from pointserve.kernels.numba.jit import inline
from pointserve.kernels.numba.jit.simd import LANES, SET_BITS, load_vector
from pointserve.kernels.numba.jit.vector_type import VectorType

_I32 = ir.IntType(32)
_HAS_AVX2 = (
    config.CPU_NAME in ("x86-64-v3", "x86-64-v4")
    if config.CPU_NAME
    else config.ENABLE_AVX and binding.get_host_cpu_features().get("avx2", False)
)


def _emit_shuffle(builder: Any, a: Any, b: Any, indices: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.VectorType(_I32, len(indices))(indices))


def _emit_min_max(builder: Any, a: Any, b: Any) -> tuple[Any, Any]:
    is_integer = isinstance(a.type.element, ir.IntType)
    is_lower = (builder.icmp_signed if is_integer else builder.fcmp_ordered)("<", a, b)
    return builder.select(is_lower, a, b), builder.select(is_lower, b, a)


def _emit_word_permutation(builder: Any, words: Any, indices: Any) -> Any:
    if _HAS_AVX2:  # LLVM has no portable form of this instruction.
        function_type = ir.FunctionType(words.type, [words.type, indices.type])
        name = "llvm.x86.avx2.permd"
        function = cgutils.get_or_insert_function(builder.module, function_type, name)
        return builder.call(function, [words, indices])
    result = words
    for lane in map(_I32, range(LANES)):
        word = builder.extract_element(words, builder.extract_element(indices, lane))
        result = builder.insert_element(result, word, lane)
    return result


@intrinsic
def permute(_: Any, vector: Any, indices: Any) -> Any:
    """Return the vector of `LANES` 32-bit or 64-bit lanes whose lane i is `vector[indices[i]]`."""
    words_per_lane = vector.dtype.bitwidth // 32
    word_count = LANES * words_per_lane

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        words = builder.bitcast(args[0], ir.VectorType(_I32, word_count))
        parts = [
            _emit_shuffle(builder, words, words, list(range(first, word_count, words_per_lane)))
            for first in range(words_per_lane)
        ]
        parts = [_emit_word_permutation(builder, part, args[1]) for part in parts]
        order = [part * LANES + lane for lane in range(LANES) for part in range(words_per_lane)]
        return builder.bitcast(_emit_shuffle(builder, parts[0], parts[-1], order), args[0].type)

    return vector(vector, indices), generate


@inline
def list_lanes(mask: int) -> Any:
    """Return the indices of the set bits of `mask`, followed by those of the other bits."""
    return load_vector(SET_BITS, mask * LANES)


@intrinsic
def reduce_min(_: Any, vector: Any) -> Any:
    """Return the smallest lane. None may be NaN."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        value, lanes = args[0], vector.lanes
        while (lanes := lanes // 2) > 0:
            halves = (
                _emit_shuffle(builder, value, value, list(range(first, first + lanes)))
                for first in (0, lanes)
            )
            value = _emit_min_max(builder, *halves)[0]
        return builder.extract_element(value, _I32(0))

    return vector.dtype(vector), generate


@intrinsic
def view_as_integers(_: Any, vector: Any) -> Any:
    """Return the bits of each float. For non-negative floats, they are in the same order."""
    result = VectorType(types.Integer.from_bitwidth(vector.dtype.bitwidth), vector.lanes)

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(result))

    return result(vector), generate


@intrinsic
def merge_vectors(_: Any, a: Any, b: Any) -> Any:
    """Return the lower and the upper half of two ascending vectors, by a bitonic merge."""
    lanes = list(range(a.lanes))

    def sort_bitonic(builder: Any, value: Any) -> Any:
        distance = a.lanes
        while (distance := distance // 2) > 0:
            partners = _emit_shuffle(builder, value, value, [lane ^ distance for lane in lanes])
            sources = [lane + a.lanes * bool(lane & distance) for lane in lanes]
            value = _emit_shuffle(builder, *_emit_min_max(builder, value, partners), sources)
        return value

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        descending = _emit_shuffle(builder, args[1], args[1], lanes[::-1])
        halves = [
            sort_bitonic(builder, half) for half in _emit_min_max(builder, args[0], descending)
        ]
        return context.make_tuple(builder, signature.return_type, halves)

    return types.UniTuple(a, 2)(a, a), generate
