"""The two synchronization routines that must run without the GIL, compiled with LLVM.

They are not Numba kernels, so they need no kernel cache and no warm-up. They take a few
milliseconds to compile.
"""

import ctypes
import sys
import time
from functools import cache
from typing import Any

from pointserve.core.primitive import import_lock

# Spans the Python code between two stages or two calls, and bounds the CPU time of an idle thread.
SPIN_TIMEOUT_NS = 300_000

Counter = ctypes.c_int64


class TeamJob(ctypes.Structure):
    """`callback(argument, index)` for each index from `next_index` to below `stop_index`."""

    _fields_ = (
        ("next_index", ctypes.c_int64),
        ("stop_index", ctypes.c_int64),
        ("callback", ctypes.c_void_p),
        ("argument", ctypes.py_object),
    )


class NativeSync:
    """The compiled routines.

    `spin_while_equal(counter, value, own_counter)` releases the GIL, increments `own_counter`, and
    returns once `counter` differs from `value` or after `SPIN_TIMEOUT_NS`. It yields the core to
    any other runnable thread.

    `claim_index_address` is a C function that takes a `TeamJob` and runs its next index, if one is
    left. A thread that gets no index never takes the GIL.
    """

    def __init__(self) -> None:
        from llvmlite import binding, ir

        module = ir.Module()
        _define_spin_while_equal(ir, module)
        _define_claim_index(ir, module)
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        machine = binding.Target.from_default_triple().create_target_machine(opt=0, jit=True)
        context = binding.create_context()
        parsed = binding.parse_assembly(str(module), context)
        engine = binding.create_mcjit_compiler(parsed, machine)
        pointer = ctypes.POINTER(Counter)
        prototype = ctypes.CFUNCTYPE(None, pointer, ctypes.c_int64, pointer)
        self.spin_while_equal = prototype(engine.get_function_address("spin_while_equal"))
        self.claim_index_address = ctypes.c_void_p(engine.get_function_address("claim_index"))
        # Never freed, since a daemon thread may execute the code while the interpreter shuts down.
        engine.detach()
        context.detach()


def find_native_sync() -> NativeSync | None:
    """Return the routines on Linux, once Numba has loaded LLVM. The NumPy backend needs neither."""
    return _compile_routines() if "numba" in sys.modules and sys.platform == "linux" else None


@cache
def _compile_routines() -> NativeSync:
    with import_lock:  # A forked child must not inherit LLVM's lock while it is held.
        return NativeSync()


def _define_spin_while_equal(ir: Any, module: Any) -> None:
    int32, int64, pointer = ir.IntType(32), ir.IntType(64), ir.IntType(64).as_pointer()
    clock_gettime = ir.Function(module, ir.FunctionType(int32, [int32, pointer]), "clock_gettime")
    sched_yield = ir.Function(module, ir.FunctionType(int32, []), "sched_yield")
    signature = ir.FunctionType(ir.VoidType(), [pointer, int64, pointer])
    function = ir.Function(module, signature, "spin_while_equal")
    counter, value, own_counter = function.args
    entry, poll, pause, end = (function.append_basic_block() for _ in range(4))
    builder = ir.IRBuilder(entry)
    timespec = builder.alloca(int64, 2)

    def read_clock() -> Any:
        builder.call(clock_gettime, [int32(time.CLOCK_MONOTONIC), timespec])
        seconds, nanoseconds = (builder.load(builder.gep(timespec, [int64(i)])) for i in (0, 1))
        return builder.add(builder.mul(seconds, int64(10**9)), nanoseconds)

    builder.atomic_rmw("add", own_counter, int64(1), "release")
    deadline = builder.add(read_clock(), int64(SPIN_TIMEOUT_NS))
    builder.branch(poll)
    builder.position_at_end(poll)
    is_equal = builder.icmp_signed("==", builder.load_atomic(counter, "acquire", 8), value)
    builder.cbranch(is_equal, pause, end)
    builder.position_at_end(pause)
    builder.call(sched_yield, [])
    builder.cbranch(builder.icmp_signed("<", read_clock(), deadline), poll, end)
    builder.position_at_end(end)
    builder.ret_void()


def _define_claim_index(ir: Any, module: Any) -> None:
    int64 = ir.IntType(64)
    signature = ir.FunctionType(ir.VoidType(), [int64.as_pointer()])
    function = ir.Function(module, signature, "claim_index")
    builder = ir.IRBuilder(function.append_basic_block())
    next_index, stop_index, callback, argument = (
        builder.gep(function.args[0], [int64(field)]) for field in range(4)
    )
    index = builder.atomic_rmw("add", next_index, int64(1), "acq_rel")
    with builder.if_then(
        builder.icmp_signed("<", index, builder.load_atomic(stop_index, "acquire", 8))
    ):
        callback_type = ir.FunctionType(ir.VoidType(), [int64, int64]).as_pointer()
        target = builder.inttoptr(builder.load(callback), callback_type)
        builder.call(target, [builder.load(argument), index])
    builder.ret_void()
