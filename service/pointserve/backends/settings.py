"""The backends' settings, which are part of the service's settings."""

import sys

from pydantic import Field
from pydantic_settings import BaseSettings, SettingsConfigDict

_MAX_TIMEOUT_SECONDS = 86_400
_DEVICE_LIST_PATTERN = r"^(auto|none|[0-9]+(,[0-9]+)*)?$"


class BackendSettings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="POINTSERVE_", allow_inf_nan=False)

    ascend_devices: str = Field(
        "auto",
        pattern=_DEVICE_LIST_PATTERN,
        description="The NPUs to use: auto for all, none (or empty), or indices such as 0,1.",
    )
    ascend_python: str = Field(
        default_factory=lambda: sys.executable,
        description="The interpreter that has torch_npu and mx_driving. Default: the service's.",
    )
    ascend_min_mb: float = Field(
        1, ge=0, description="The minimum input size that auto sends to an NPU, in MiB."
    )
    ascend_timeout: float = Field(
        30,
        gt=0,
        le=_MAX_TIMEOUT_SECONDS,
        description="The timeout of a call to an NPU worker, in seconds.",
    )
    ascend_start_timeout: float = Field(
        180,
        gt=0,
        le=_MAX_TIMEOUT_SECONDS,
        description="The timeout for loading the SDK and for each self-test call, in seconds.",
    )
    cuda_devices: str = Field(
        "auto",
        pattern=_DEVICE_LIST_PATTERN,
        description="The GPUs to use: auto for all, none (or empty), or indices such as 0,1.",
    )
    allow_tf32: bool = Field(
        False, description="Allow TF32 in a GPU's float32 products, which is faster and less exact."
    )
    lazy_compile: bool = Field(
        False, description="Compile each CPU kernel on its first call, and not before readiness."
    )
