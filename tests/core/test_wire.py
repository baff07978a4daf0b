import itertools

import msgpack
import numpy as np
import pytest

from pointserve import LimitError
from pointserve.core.buffer_pool import MIN_POOLED_BYTES, BufferPool
from pointserve.operators import OPERATORS
from pointserve.wire.envelope import MAX_ENVELOPE_BYTES, check_msgpack_envelope
from pointserve.wire.messages import read_request
from pointserve.wire.msgpack_format import MsgpackFormat
from pointserve.wire.packing import pack


@pytest.mark.parametrize("name_length", range(1, 9))
def test_packed_tensors_are_aligned_and_stock_msgpack_reads_them(name_length):
    arrays = {
        "x" * name_length: np.arange(1.0, 4),
        "odd": np.full(3, 7, np.uint8),
        "big": np.full(10_000, 0.1),
    }
    body = b"".join(pack({"tensors": arrays, "note": "hi"}, "tensors"))
    message = msgpack.unpackb(body)
    assert message["note"] == "hi"
    for name, array in arrays.items():
        data = array.tobytes()
        assert message["tensors"][name] == {
            "dtype": array.dtype.name,
            "shape": [len(array)],
            "data": data,
        }
        assert body.index(data) % 8 == 0


def test_a_large_array_is_packed_without_a_copy():
    array = np.zeros(100_000)
    assert any(
        np.shares_memory(np.frombuffer(part, np.uint8), array)
        for part in pack({"t": {"x": array}}, "t")
    )


@pytest.mark.parametrize(
    "create_view",
    [
        lambda a: a[8:].view(np.float64).reshape(1, -1),
        lambda a: a.data[8:],
        lambda a: np.ndarray(4, np.int32, np.asarray(a.data[8:]), 8),
    ],
)
def test_a_buffer_is_reused_only_after_its_last_view_is_freed(create_view):
    buffer_pool = BufferPool(8 * MIN_POOLED_BYTES)
    first = buffer_pool.allocate(MIN_POOLED_BYTES)
    first[:] = 7
    address, retained_view = first.ctypes.data, create_view(first)
    del first
    second = buffer_pool.allocate(MIN_POOLED_BYTES)
    assert second.ctypes.data != address
    del retained_view
    reused = buffer_pool.allocate(MIN_POOLED_BYTES + 1)
    assert (reused.ctypes.data, reused[0], len(reused)) == (address, 7, MIN_POOLED_BYTES + 1)


@pytest.mark.parametrize("single_floats", [False, True])
def test_the_envelope_size_excludes_binary_data(single_floats):
    # Filled with the first byte of a bin, so that a wrong offset changes the count.
    lengths = [0, 1, 2, 4, 8, 16, 31, 198, 0xC6C6, 70_000]
    integers = [int.from_bytes(b"\xc6" * n, signed=s) for n in (1, 2, 4, 8) for s in (False, True)]
    values = [None, True, 5, -5, 0.1, *integers, [0] * 0xC6C6, [0] * 0x1C6C6]
    values += [dict.fromkeys(range(n)) for n in (1, 198, 0x1C6C6)]
    values += ["\u0186" * (n // 2) for n in lengths]
    values += [msgpack.ExtType(1, b"\xc6" * n) for n in lengths]
    values += [b"\xc6" * n for n in lengths]

    def pack_message(padding):
        message = {"values": values, "data": bytes(3 << 20), "padding": "x" * padding}
        return memoryview(msgpack.packb(message, use_single_float=single_floats))

    max_padding = MAX_ENVELOPE_BYTES - (
        len(pack_message(70_000)) - 70_000 - sum(lengths) - (3 << 20)
    )
    check_msgpack_envelope(pack_message(max_padding))
    with pytest.raises(LimitError, match="excluding tensor data"):
        check_msgpack_envelope(pack_message(max_padding + 1))


@pytest.mark.parametrize("keys", list(itertools.permutations(["dtype", "shape", "data"])))
@pytest.mark.parametrize("shift", range(8))
def test_misaligned_tensors_are_read_in_place(keys, shift):
    arrays = {
        "src": np.array([1.5, 2.5, 3.5]),
        "index": np.array([4, 5, 6]),
        "out": np.array([7.5]),
    }

    def build_tensor_map(array):
        fields = {"dtype": array.dtype.name, "shape": array.shape, "data": array.tobytes()}
        return {key: fields[key] for key in keys}

    message = {
        "backend": "b" * shift,
        "inputs": {name: build_tensor_map(a) for name, a in arrays.items()},
    }
    body = np.frombuffer(msgpack.packb(message), np.uint8).copy()
    request = read_request(MsgpackFormat(), OPERATORS["scatter_mean"], body)
    np.testing.assert_equal(request.inputs, arrays)
    assert all(a.flags.aligned and np.shares_memory(a, body) for a in request.inputs.values())
