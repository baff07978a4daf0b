import sys
from importlib.metadata import EntryPoint
from types import SimpleNamespace

import pytest

from pointserve.backends import NumpyBackend, plugins
from pointserve.engine import Engine
from tests.plugins.support import CorrectPlugin


@pytest.fixture
def create_engine(monkeypatch):
    """A factory of engines with `numpy` and one plug-in, whose `members` are overridden."""

    def create(target=None, name="mine", **members):
        target = target or type("Mine", (CorrectPlugin,), members)
        monkeypatch.setitem(sys.modules, "their_module", SimpleNamespace(target=target))
        entry = EntryPoint(name, "their_module:target", plugins.ENTRY_POINT_GROUP)
        monkeypatch.setattr(plugins, "entry_points", lambda group: [entry])
        return Engine([NumpyBackend(), *plugins.load_plugins(["numpy"])], threads=1)

    return create
