"""The worker's request loop, which opens one NPU and runs one SDK call at a time.

It is a separate process because importing mx_driving redirects `torch.cuda` process-wide.
"""

from __future__ import annotations

import socket
import traceback
from contextlib import suppress
from importlib import import_module
from time import perf_counter

from .channel import Message, receive_message, send_message


class Npu:
    def __init__(self, index: int) -> None:
        self._torch = torch = import_module("torch")
        import_module("torch_npu")
        self._sdk_calls = import_module(".sdk_calls", __package__)
        if index >= (device_count := torch.npu.device_count()):
            raise RuntimeError(f"the device index is {index}; torch_npu finds {device_count} NPUs")
        # Do not set `allow_hf32`: that starts CANN's graph compiler. Matrix products default to
        # full precision, and no call here reads the convolution flag.
        torch.npu.set_device(index)
        self.name = torch.npu.get_device_name(index)
        self.core_count = torch.npu.get_device_properties(index).vector_core_num

    def run_request(self, request: Message) -> Message:
        """Run an SDK call. The response omits the tensors if they exceed `max_result_bytes`."""
        function = getattr(self._sdk_calls, request.fields["function"])
        start_ms = self._synchronize()
        tensors = {
            name: self._torch.from_numpy(array).npu() for name, array in request.tensors.items()
        }
        uploaded_ms = self._synchronize()
        results = function(**tensors, **request.fields["attrs"])
        computed_ms = self._synchronize()
        result_bytes = sum(result.numel() * result.element_size() for result in results.values())
        if result_bytes > request.fields["max_result_bytes"]:
            results = {}
        arrays = {name: result.contiguous().cpu().numpy() for name, result in results.items()}
        stages = {
            "to_device": uploaded_ms - start_ms,
            "device": computed_ms - uploaded_ms,
            "from_device": self._synchronize() - computed_ms,
        }
        return Message({"result_bytes": result_bytes, "stages": stages}, arrays)

    def is_healthy(self) -> bool:
        """Return False after a kernel fault, which makes every later device call raise."""
        try:
            self._synchronize()
        except Exception:
            return False
        return True

    def _synchronize(self) -> float:
        """Wait for the device to finish its queue, and return the time in milliseconds."""
        self._torch.npu.synchronize()
        return perf_counter() * 1e3


def serve_requests(file_descriptor: int, device_index: int) -> None:
    with socket.socket(fileno=file_descriptor) as channel, suppress(EOFError, ConnectionError):
        channel.set_inheritable(False)
        try:
            npu = Npu(device_index)
        except Exception as error:
            send_message(channel, _build_error_response(error, is_fatal=True))
            return
        send_message(channel, Message({"name": npu.name, "cores": npu.core_count}, {}))
        while True:
            send_message(channel, _handle_request(npu, receive_message(channel)))


def _handle_request(npu: Npu, request: Message) -> Message:
    try:
        return npu.run_request(request)
    except Exception as error:
        return _build_error_response(error, is_fatal=not npu.is_healthy())


def _build_error_response(error: BaseException, is_fatal: bool) -> Message:
    """Describe `error` and its causes. torch names a missing CANN library only in the cause."""
    traceback.print_exc()
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    description = ", caused by ".join(f"{type(item).__name__}: {item}"[:500] for item in chain)
    return Message({"error": description, "fatal": is_fatal}, {})
