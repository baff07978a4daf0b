"""Small device functions, and the encoding of their arguments."""

import struct

import triton
import triton.language as tl

INF = tl.constexpr(float("inf"))
# Larger than any row index.
NO_ROW = tl.constexpr(2**31 - 1)


def encode_float(value: float) -> int:
    """Return the bits of a float64. Triton would round a float argument to float32."""
    bits: int = struct.unpack("q", struct.pack("d", value))[0]
    return bits


@triton.jit
def decode_float(bits, dtype: tl.constexpr):
    return tl.cast(bits, tl.int64).to(tl.float64, bitcast=True).to(dtype)


@triton.jit
def decode_squared_radius(bits, dtype: tl.constexpr):
    radius = decode_float(bits, dtype)
    return radius * radius


@triton.jit
def is_any(mask):
    return tl.max(mask.to(tl.int32)) != 0


@triton.jit
def get_biased_exponent(values):
    """Return the exponent field of non-negative float64 values."""
    return (values.to(tl.int64, bitcast=True) >> 52).to(tl.int32)


@triton.jit
def compute_power_of_two(exponent):
    return ((exponent + 1023).to(tl.int64) << 52).to(tl.float64, bitcast=True)


@triton.jit
def find_sample(ptr, sample_count, rows):
    """Return the sample of each row, by binary search. It is in range even for invalid offsets."""
    samples = rows * 0
    size = sample_count
    while size > 1:
        half = size >> 1
        samples += tl.where(tl.load(ptr + samples + half) <= rows, half, 0)
        size -= half
    return samples


@triton.jit
def load_sample_range(ptr, samples, mask, row_count):
    """Return the samples' first and past-the-end rows, clamped since `ptr` may be invalid."""
    begin = tl.maximum(tl.load(ptr + samples, mask, other=0), 0)
    end = tl.minimum(tl.load(ptr + samples + 1, mask, other=0), row_count)
    return begin, tl.where(begin < end, end, 0)
