"""The service's handle to one worker process."""

import os
import signal
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

from pointserve.backends.ascend.worker.channel import Message, receive_message, send_message
from pointserve.core.errors import WorkerError


class WorkerLostError(WorkerError):
    """The worker died, hung or lost its device. Its process must be replaced."""


class WorkerProcess:
    """A worker process. Linux kills it when the thread that created it exits."""

    def __init__(self, python: str, device_index: int) -> None:
        self._channel, worker_channel = socket.socketpair()
        script = Path(__file__).with_name("worker") / "boot.py"
        with worker_channel:
            try:
                self._process = subprocess.Popen(
                    [python, script, str(worker_channel.fileno()), str(device_index)],
                    stdin=subprocess.DEVNULL,
                    stdout=2,  # The SDK prints, and the service's stdout may carry data.
                    env={k: v for k, v in os.environ.items() if not k.startswith("POINTSERVE_")},
                    pass_fds=[worker_channel.fileno()],
                    start_new_session=True,  # Ctrl-C drains the service, which still needs it.
                )
            except OSError as error:
                self._channel.close()
                raise WorkerLostError(f"the worker could not start: {error}") from None

    def exchange_messages(self, request: Message | None, timeout: float) -> Message:
        """Send `request`, if any, and return the next response."""
        self._channel.settimeout(timeout)
        try:
            if request:
                send_message(self._channel, request)
            response = receive_message(self._channel)
        except TimeoutError:
            raise WorkerLostError(f"the worker did not respond within {timeout:g} s") from None
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
            self.check_alive()
            raise WorkerLostError("the worker closed its channel") from None
        except (ValueError, TypeError, RecursionError) as error:
            raise WorkerLostError(f"the worker's response is malformed: {error}") from None
        if "error" in response.fields:
            error_type = WorkerLostError if response.fields["fatal"] else WorkerError
            raise error_type(f"the worker raised {response.fields['error']}")
        return response

    def check_alive(self) -> None:
        if (status := self._process.poll()) is not None:
            cause = f"from signal {-status}" if status < 0 else f"with exit status {status}"
            raise WorkerLostError(f"the worker died {cause}")

    def interrupt(self) -> None:
        """Make the current exchange fail immediately. Any thread may call this."""
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)

    def stop(self) -> None:
        """Kill the worker, and the compilers that the SDK may have started."""
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._channel.close()
        with suppress(subprocess.TimeoutExpired):  # A process in a driver call can ignore SIGKILL.
            self._process.wait(10)
