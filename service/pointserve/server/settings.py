"""The service's settings. Each is also a flag of `pointserve serve` and a POINTSERVE_* variable."""

import ipaddress
import re
import secrets
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator
from pydantic_settings import NoDecode

from pointserve.backends.settings import BackendSettings
from pointserve.core.machine import get_cpu_count, get_memory_limit
from pointserve.core.memory import MIB
from pointserve.core.pipeline import NAME_PATTERN
from pointserve.wire.headers import parse_api_key

# The memory that the process uses before any request, with Numba loaded and compiling.
_PROCESS_OVERHEAD_MB = 384


def _get_available_mb() -> int:
    total = get_memory_limit() // MIB
    return max(total - _PROCESS_OVERHEAD_MB, total // 8)


class Settings(BackendSettings, hide_input_in_errors=True):
    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(8000, ge=0, le=65535, description="The port to listen on.")
    model: Annotated[list[str], NoDecode] = Field(
        default_factory=list,
        description="Serve a Model or a Pipeline: NAME=module:attribute. Repeatable.",
    )
    threads: int = Field(
        default_factory=get_cpu_count,
        ge=1,
        description="Threads that share one call's tiles. Default: the usable cores.",
    )
    api_key: str | None = Field(
        None, repr=False, description="The bearer key that callers must send. Default: none."
    )
    generate_api_key: bool = Field(
        False, description="Without --api-key or --allow-unauthenticated, generate and print a key."
    )
    allow_unauthenticated: bool = Field(
        False, description="Allow listening beyond loopback without a key."
    )
    allowed_hosts: str | None = Field(
        None, description="This service's domain names, separated by commas."
    )
    max_body_mb: int = Field(
        default_factory=lambda: min(1024, _get_available_mb() // 4),
        ge=1,
        description="The largest request, in MiB. Default: 1024, or a quarter of the memory.",
    )
    max_json_mb: int = Field(16, ge=1, description="The largest JSON request or reply, in MiB.")
    max_memory_mb: int = Field(
        default_factory=lambda: _get_available_mb() // 2,
        ge=1,
        description="Memory for all calls' results and intermediates, in MiB. Default: half.",
    )
    max_queue: int = Field(128, ge=1, description="The maximum number of in-flight requests.")
    max_queue_mb: int = Field(
        default_factory=lambda: _get_available_mb() // 4,
        ge=1,
        description="Memory for the bodies of in-flight requests, in MiB. Default: a quarter.",
    )
    timeout: float = Field(300, gt=0, description="A request's deadline, in seconds.")
    stall_timeout: float = Field(
        30, gt=0, description="The idle timeout of an upload, download or connection, in seconds."
    )
    drain_timeout: float = Field(
        20, ge=0, description="Seconds that in-flight requests may take after SIGTERM."
    )
    log_level: Literal["info", "warning", "error"] = Field(
        "info", description="info (one line per request), warning or error."
    )

    _is_key_generated: bool = False

    @property
    def generated_api_key(self) -> str | None:
        return self.api_key if self._is_key_generated else None

    @field_validator("model", mode="before")
    @classmethod
    def _parse_models(cls, value: str | list[str]) -> list[str]:
        """The environment variable separates entries with commas or whitespace."""
        entries = value.replace(",", " ").split() if isinstance(value, str) else value
        for entry in entries:
            if not re.fullmatch(rf"{NAME_PATTERN}=[\w.]+:[\w.]+", entry):
                raise ValueError(f"the value is {entry!r}; expected NAME=module:attribute")
        return entries

    @field_validator("api_key")
    @classmethod
    def _check_key(cls, api_key: str | None) -> str | None:
        return None if api_key is None else parse_api_key(api_key)

    @model_validator(mode="after")
    def _require_authentication(self) -> Self:
        if self.generate_api_key and not (self.api_key or self.allow_unauthenticated):
            self.api_key, self._is_key_generated = secrets.token_hex(32), True
        if not (self.api_key or self.allow_unauthenticated or _is_loopback(self.host)):
            raise ValueError(
                f"anyone who can reach {self.host!r} could use this service; "
                "set --api-key, or accept that with --allow-unauthenticated"
            )
        return self


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
