"""Backends from other packages, each in a wrapper that isolates its errors."""

import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from importlib.metadata import EntryPoint, entry_points

from pointserve.backends.extensions import find_extensions
from pointserve.backends.external import convert_external_errors, validate_outputs
from pointserve.backends.verification import ExampleVerifier
from pointserve.core.arrays import Array
from pointserve.core.backend import Backend
from pointserve.core.errors import PointserveError
from pointserve.core.operator import Call, Operator
from pointserve.core.prepared import get_array
from pointserve.core.run import Run
from pointserve.core.tensors import Role
from pointserve.operators import OPERATORS

ENTRY_POINT_GROUP = "pointserve.backends"

log = logging.getLogger("pointserve")


def load_plugins(reserved_names: Collection[str]) -> list[Backend]:
    """Return one backend for each entry point, including those that fail to load."""
    plugins: dict[str, Backend] = {}
    entries = entry_points(group=ENTRY_POINT_GROUP)
    for entry in sorted(entries, key=lambda entry: (entry.name, entry.value)):
        plugin = Plugin(entry, is_duplicate=entry.name in {"auto", *reserved_names, *plugins})
        plugins[plugin.name] = plugin
    return list(plugins.values())


class Plugin(Backend):
    """Wraps a plug-in. An error in `declines` or `run` fails one call; any other disables it."""

    # A plug-in that did not load keeps this priority, which `auto` never reaches.
    priority = -1

    def __init__(self, entry: EntryPoint, is_duplicate: bool) -> None:
        self.name = f"{entry.name}@{entry.module}" if is_duplicate else entry.name
        self._disabled_reason: str | None = None
        self._verifier = ExampleVerifier(self)
        if is_duplicate:
            self._disable(f"the name {entry.name} is already in use")
        else:
            self._call_guarded(f"loading {entry.value}", lambda: self._load_backend(entry))

    def unavailable(self) -> str | None:
        reason = self._call_guarded("unavailable()", lambda: _to_reason(self._inner.unavailable()))
        return self._disabled_reason or reason

    def implements(self, operator: Operator) -> bool:
        return bool(
            self._call_guarded("implements()", lambda: bool(self._inner.implements(operator)))
        )

    def excluded(self) -> dict[str, str]:
        def get_exclusions() -> dict[str, str]:
            return {str(name): str(reason) for name, reason in self._inner.excluded().items()}

        exclusions = self._call_guarded("excluded()", get_exclusions) or {}
        return self._verifier.get_failures() | exclusions

    def declines(self, call: Call, run: Run) -> str | None:
        is_auto = call.request.backend == "auto"
        for extension in find_extensions(call):
            if extension not in self._extensions:
                return f"the call uses {extension}, which is not in its supported_extensions"
        features_dtype = call.dtypes.get(Role.FEATURES)
        if is_auto and features_dtype is not None and features_dtype.kind != "f":
            return "the features are integers, and auto sends only floats to a plug-in"
        with convert_external_errors("its declines()"):
            reason = _to_reason(self._inner.declines(_make_read_only(call), run))
        return reason or (self._verifier.verify_operator(call.operator) if is_auto else None)

    def run(self, call: Call, run: Run) -> Mapping[str, Array]:
        with convert_external_errors("its run()"):
            return validate_outputs(call, self._inner.run(_make_read_only(call), run))

    def wait_until_open(self, run: Run) -> None:
        self._call_guarded("wait_until_open()", lambda: self._inner.wait_until_open(run))

    def warm_up(self, run: Run) -> None:
        self._call_guarded("warm_up()", lambda: self._inner.warm_up(run))
        for operator in OPERATORS.values():
            run.checkpoint()
            if self.automatic and self.implements(operator):
                self._verifier.verify_operator(operator)

    def close(self) -> None:
        self._call_guarded("close()", lambda: self._inner.close())

    def _load_backend(self, entry: EntryPoint) -> None:
        self._inner: Backend = entry.load()()
        if not isinstance(self._inner, Backend):
            raise TypeError(f"it returned a {type(self._inner).__name__}; expected a Backend")
        self.priority, self.automatic = int(self._inner.priority), bool(self._inner.automatic)
        self._extensions = frozenset(getattr(self._inner, "supported_extensions", ()))

    def _call_guarded[T](self, description: str, function: Callable[[], T]) -> T | None:
        if self._disabled_reason:
            return None
        try:
            with convert_external_errors(description):
                return function()
        except PointserveError as error:
            self._disable(str(error))
            return None

    def _disable(self, reason: str) -> None:
        self._disabled_reason = reason
        log.warning("the plug-in %s is unavailable: %s", self.name, reason)


def _to_reason(reason: object) -> str | None:
    return str(reason) if reason else None


def _make_read_only(call: Call) -> Call:
    """Return `call` with read-only inputs, since the caller and the next backend still use them."""
    inputs = {name: get_array(value).view() for name, value in call.inputs.items()}
    for array in inputs.values():
        array.flags.writeable = False
    return replace(call, inputs=inputs)
