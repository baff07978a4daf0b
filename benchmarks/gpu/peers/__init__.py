"""Other GPU implementations of the operators. Each module registers those of one family."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from importlib import import_module
from pkgutil import iter_modules

from torch import Tensor

# Takes the operator's arguments by name, with CUDA tensors. Returns the outputs that have our
# layout and order, by our names, which are compared with ours.
Peer = Callable[..., Mapping[str, Tensor]]

_PEERS: dict[str, dict[str, Peer]] = defaultdict(dict)


def register_peer(peer_name: str, operator_name: str) -> Callable[[Peer], Peer]:
    def add_peer(peer: Peer) -> Peer:
        _PEERS[operator_name][peer_name] = peer
        return peer

    return add_peer


def load_peers() -> Mapping[str, Mapping[str, Peer]]:
    """Return the peers by operator name, then by peer name."""
    for module in iter_modules(__path__):
        import_module(f"{__name__}.{module.name}")
    return _PEERS
