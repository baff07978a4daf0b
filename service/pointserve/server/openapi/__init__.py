"""The OpenAPI document."""

from pointserve.server.openapi.document import build_openapi

__all__ = ["build_openapi"]
