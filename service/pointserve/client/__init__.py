"""The operators, run by a pointserve service. Loads neither Numba nor FastAPI."""

from pointserve.client.clients import AsyncClient, Client

__all__ = ["AsyncClient", "Client"]
