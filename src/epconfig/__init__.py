"""Typed, checked configuration for ONNX Runtime sessions. Only the names here are public."""

from epconfig.api import create_session, load, validate
from epconfig.config.schema import SessionConfig
from epconfig.errors import BindingError, ConfigError, EpconfigError, Finding, ModelError, ProviderUnavailableError
from epconfig.model.data import ModelData
from epconfig.options.cpu import CPUProviderOptions
from epconfig.options.cuda import CUDAProviderOptions
from epconfig.options.provider import StringConfigProviderOptions
from epconfig.options.session import SessionSettings
from epconfig.options.shapes import ShapeProfile
from epconfig.options.tensorrt import TensorRTProviderOptions
from epconfig.runtime.factory import SessionFactory
from epconfig.runtime.report import SessionReport

__all__ = [  # noqa: RUF022 (grouped by subject)
    # Options
    "StringConfigProviderOptions",
    "CPUProviderOptions",
    "CUDAProviderOptions",
    "TensorRTProviderOptions",
    "SessionSettings",
    "ShapeProfile",
    # Files
    "SessionConfig",
    "load",
    "validate",
    # Sessions
    "SessionFactory",
    "SessionReport",
    "ModelData",
    "create_session",
    # Errors
    "Finding",
    "EpconfigError",
    "ConfigError",
    "ProviderUnavailableError",
    "ModelError",
    "BindingError",
]
