"""The interface of all backends, built in or plugged in."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from pointserve.core.arrays import Array
from pointserve.core.device import HOST, Device
from pointserve.core.operator import Call, Operator, Request
from pointserve.core.primitive import NUMBA_KERNELS, KernelTable
from pointserve.core.run import Run


class Backend(ABC):
    """Runs checked calls, from several threads at once.

    `auto` selects the backend of highest `priority` that does not decline a call.
    """

    name: str
    priority: int
    # If false, only calls that name the backend use it.
    automatic = True
    # Where a call's inputs are bound, and the kernels of the primitives that run for it.
    device: Device = HOST
    kernels: KernelTable = NUMBA_KERNELS

    def unavailable(self) -> str | None:
        """Return why the backend can run nothing on this machine, or None."""
        return None

    def describe_devices(self) -> str | None:
        """Return what the backend runs on, for the service's listing."""
        return None

    def implements(self, operator: Operator) -> bool:
        return True

    def excluded(self) -> Mapping[str, str]:
        """Return the operators that the backend implements but always declines, with reasons."""
        return {}

    def select_device(self, request: Request, run: Run) -> str | None:
        """Select the device on which `request` is bound, or return why the backend declines it."""
        run.select_device(self.device, self.kernels)
        return None

    def declines(self, call: Call, run: Run) -> str | None:
        """Return why the backend will not run this call of an implemented operator, or None."""
        return None

    @abstractmethod
    def run(self, call: Call, run: Run) -> Mapping[str, Array]:
        """Compute the call's outputs, by name."""

    def wait_until_open(self, run: Run) -> None:  # noqa: B027
        """Wait until the backend's availability is known. Called before `warm_up`."""

    def warm_up(self, run: Run) -> None:  # noqa: B027
        """Do the one-time work of the first calls. The service is ready when this returns."""

    def close(self) -> None:  # noqa: B027
        """Release the backend's resources."""
