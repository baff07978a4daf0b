"""Access control: the API key, and protection against cross-site requests."""

import hashlib
import hmac
import ipaddress
import socket
from functools import lru_cache
from urllib.parse import urlsplit

from pointserve.core.errors import AuthError, quote_value
from pointserve.server.settings import Settings

PUBLIC_PATHS = frozenset(
    {"/", "/docs", "/openapi.json", "/healthz", "/readyz", "/v2/health/live", "/v2/health/ready"}
)


class CrossSiteError(AuthError):
    """The request's Origin or Host header is not allowed."""

    status = 403


class AccessPolicy:
    def __init__(self, settings: Settings) -> None:
        self._key_digest = _hash_key(settings.api_key.encode()) if settings.api_key else None
        self._is_loopback_only = not settings.allow_unauthenticated
        self._allowed_hosts = set((settings.allowed_hosts or "").lower().replace(",", " ").split())
        self._own_host_names = self._allowed_hosts | {
            settings.host.lower(),
            socket.gethostname().lower(),
        }

    def check_request(self, path: str, headers: dict[bytes, bytes]) -> None:
        if path in PUBLIC_PATHS or path.startswith("/static/"):
            return
        host, origin = headers.get(b"host", b""), headers.get(b"origin")
        if origin is not None:
            self._check_origin(origin, host)
        if self._key_digest:
            _check_key(self._key_digest, headers.get(b"authorization", b""))
        elif origin is not None or self._is_loopback_only:
            # Browsers send Origin with every POST, so programs may call a cluster by any name.
            self._check_host(host)

    def _check_origin(self, origin: bytes, host: bytes) -> None:
        origin_host = origin.partition(b"://")[2]
        if (
            origin_host.lower() != host.lower()
            and _parse_host_name(origin_host) not in self._allowed_hosts
        ):
            detail = (
                f"the Origin {quote_value(origin.decode('latin-1'))} may not use this service; "
                "if it is a reverse proxy, add its host name to --allowed-hosts"
            )
            raise CrossSiteError(detail, code="foreign_origin")

    def _check_host(self, host: bytes) -> None:
        """Reject DNS rebinding, which passes the Origin check with a domain of another site."""
        name = _parse_host_name(host)
        if name not in self._own_host_names and _is_registrable_domain(name):
            detail = f"{quote_value(name)} is not a name of this service; add it to --allowed-hosts"
            raise CrossSiteError(detail, code="foreign_host")


def _check_key(expected: bytes, authorization: bytes) -> None:
    scheme, _, token = authorization.partition(b" ")
    if scheme.lower() != b"bearer":
        raise AuthError("this service needs a key, in the header `Authorization: Bearer KEY`")
    if not hmac.compare_digest(_hash_key(token.strip()), expected):
        raise AuthError("the key is wrong")


def _hash_key(key: bytes) -> bytes:
    """Return a fixed-length digest, so that the comparison does not leak the key's length."""
    return hashlib.sha256(key).digest()


@lru_cache(16)
def _parse_host_name(host: bytes) -> str:
    text = host.decode("latin-1")
    try:
        return urlsplit(f"//{text}").hostname or text
    except ValueError:
        return text


@lru_cache(16)
def _is_registrable_domain(name: str) -> bool:
    """Return False for an IP address, a name without a dot, or a name under localhost."""
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return "." in name and not name.endswith(".localhost")
    return False
