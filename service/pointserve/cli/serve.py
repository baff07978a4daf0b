"""`pointserve serve`, whose flags are the fields of `Settings`."""

import gc
import inspect
import sys
from collections.abc import Callable
from typing import Annotated, Any, Literal, get_origin

import typer
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from pointserve.cli import DEFAULT_GC_THRESHOLDS
from pointserve.core.errors import InputError
from pointserve.server.settings import Settings


def add_setting_flags[Command: Callable[..., None]](command: Command) -> Command:
    """Replace `**flags` in a command's signature with one option per setting."""
    own_parameters = inspect.signature(command).parameters.values()
    parameters = [
        parameter for parameter in own_parameters if parameter.kind is not parameter.VAR_KEYWORD
    ]
    parameters += [
        _create_flag_parameter(name, field) for name, field in Settings.model_fields.items()
    ]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def read_settings(flags: dict[str, Any]) -> Settings:
    """Return the settings from the explicit flags, else the environment, else the defaults."""
    try:
        return Settings(**{name: value for name, value in flags.items() if value is not None})
    except ValidationError as error:
        first_error = error.errors()[0]
        flag = "".join(f"--{str(name).replace('_', '-')}: " for name in first_error["loc"][:1])
        raise InputError(flag + first_error["msg"].removeprefix("Value error, ")) from None


def print_generated_key(settings: Settings) -> None:
    if key := settings.generated_api_key:
        print(
            f"pointserve: generated the API key {key}\n"
            "Send it as `Authorization: Bearer KEY`. Set POINTSERVE_API_KEY to choose your own, "
            "or POINTSERVE_ALLOW_UNAUTHENTICATED=true to serve without one.",
            file=sys.stderr,
            flush=True,
        )


def _create_flag_parameter(name: str, field: FieldInfo) -> inspect.Parameter:
    is_default_hidden = field.default_factory or field.default is None or field.default is False
    help_text = f"{field.description}{'' if is_default_hidden else f' Default: {field.default}.'}"
    option = typer.Option(f"--{name.replace('_', '-')}", help=help_text)
    value_type: Any = str if get_origin(field.annotation) is Literal else field.annotation
    annotation = Annotated[value_type | None, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


@add_setting_flags
def run_command(**flags: Any) -> None:
    """Each flag is also a variable: --max-body-mb is POINTSERVE_MAX_BODY_MB."""
    settings = read_settings(flags)
    print_generated_key(settings)
    from pointserve.server import launch

    # A cycle can keep a request's arrays alive, so a service collects at the usual rate.
    gc.freeze()
    gc.set_threshold(*DEFAULT_GC_THRESHOLDS)
    launch.serve(settings)
