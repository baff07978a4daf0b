"""The retry policy. Every request is idempotent, since the service is stateless."""

from email.utils import mktime_tz, parsedate_tz
from random import SystemRandom
from time import monotonic, time

from pointserve.core.errors import PointserveError

_MAX_FAILURE_COUNT = 8
_INITIAL_DELAY_SECONDS, _MAX_DELAY_SECONDS = 0.05, 2.0

# Stateless, so it neither advances the program's generator nor repeats in forked workers.
_random = SystemRandom()


class RetryableError(Exception):
    """A transient failure. `error` is raised if no retry is left."""

    def __init__(self, error: PointserveError, retry_after: str = "") -> None:
        self.error = error
        self.min_delay = _parse_retry_after(retry_after)


class Backoff:
    """Exponential backoff with jitter, for the attempts of one request.

    A 503 is retried for `timeout` seconds. Other failures are also limited in number, since the
    request itself may be crashing the replicas.
    """

    def __init__(self, timeout: float) -> None:
        self._deadline = monotonic() + timeout
        self._delay = _INITIAL_DELAY_SECONDS
        self._failure_count = 0

    def compute_delay(self, failure: RetryableError) -> float:
        """Return the seconds to wait before the next attempt, or raise if no retry is left."""
        delay = failure.min_delay + self._delay * _random.uniform(0.5, 1)
        self._delay = min(2 * self._delay, _MAX_DELAY_SECONDS)
        self._failure_count += failure.error.status != 503
        if self._failure_count > _MAX_FAILURE_COUNT or monotonic() + delay > self._deadline:
            raise failure.error from failure.__cause__
        return delay


def _parse_retry_after(value: str) -> float:
    """Return the delay for a Retry-After in seconds or as an HTTP date, or 0 if it is invalid."""
    try:
        date = parsedate_tz(value)
        return max(0.0, mktime_tz(date) - time() if date else float(value))
    except (ValueError, OverflowError):
        return 0.0
