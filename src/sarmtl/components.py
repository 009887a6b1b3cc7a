"""Instantiation of training-only components from settings.

Components are losses, augmentations, weightings, optimisers, loggers and callbacks. A setting
specifies one as a built-in name, as a mapping with that `name` or Hydra's `_target_` plus
constructor arguments, or as a Python object.
"""

import inspect
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from pydantic import BaseModel

from sarmtl.errors import UserError

type Component = Any

_OBJECT_KEY = "_object_"  # Marks the serialised description of a Python object.


def convert_to_plain_data(value: Any, depth: int = 0) -> Any:
    """Convert `value` to JSON-compatible data.

    Args:
        value: Any nested value. An arbitrary object becomes a mapping with its qualified name and
            the constructor arguments that it stores as attributes.
        depth: Number of enclosing objects. Arguments are omitted if it is greater than 1.
    """
    if isinstance(value, BaseModel):
        value = dict(value)
    if isinstance(value, Mapping):
        return {str(key): convert_to_plain_data(item, depth) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [convert_to_plain_data(item, depth) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist") and not isinstance(value, type):  # An array or an array scalar.
        return value.tolist()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, partial):
        return convert_to_plain_data(value.func) | convert_to_plain_data(value.keywords, depth + 1)
    return _serialise_object(value, depth)


def _serialise_object(value: Any, depth: int) -> dict[str, Any]:
    """Return the qualified name of `value` and the constructor arguments that it stores."""
    is_class_or_function = hasattr(value, "__qualname__")
    definition = value if is_class_or_function else type(value)
    parameter_names = []
    if not is_class_or_function and depth <= 1:
        parameter_names = list(inspect.signature(definition.__init__).parameters)
    attributes = getattr(value, "__dict__", {})
    attributes = attributes | attributes.get("_buffers", {}) | attributes.get("_modules", {})
    arguments = {
        name: convert_to_plain_data(attributes[name], depth + 1)
        for name in parameter_names
        if name in attributes
    }
    return {_OBJECT_KEY: f"{definition.__module__}.{definition.__qualname__}", **arguments}


def _is_object_config(mapping: Mapping[str, Any]) -> bool:
    """Return whether `mapping` describes one object, as opposed to holding nested values."""
    return "_target_" in mapping or _OBJECT_KEY in mapping


def list_components(config: Any) -> list[Component]:
    """Return the non-empty components in `config`: a single component, a list or a mapping."""
    if isinstance(config, Mapping) and not _is_object_config(config):
        components = list(config.values())
    elif isinstance(config, list | tuple):
        components = list(config)
    else:
        components = [config]
    return [component for component in components if component]


def _import_target(setting: str, target: str) -> Any:
    from hydra.utils import get_object

    try:
        return get_object(target)
    except (ImportError, ValueError) as error:
        raise UserError(
            f"{setting}: {target} cannot be imported ({error.__cause__ or error}). Add its file "
            "to SARMTL_PLUGINS, or its directory to PYTHONPATH."
        ) from error


def create_factory(
    setting: str, config: Component, built_in: Mapping[str, Callable[..., Any]]
) -> partial[Any] | None:
    """Return the constructor of a component with its arguments bound.

    Args:
        setting: Dotted name of the setting, for error messages.
        config: Value of the setting.
        built_in: Constructors of the built-in components, by name.

    Returns:
        The bound constructor, or None if `config` is already an instance.

    Raises:
        UserError: If `config` names no constructor, or is a serialised Python object.
    """
    if isinstance(config, str):
        config = {"name": config}
    if not isinstance(config, Mapping):
        return partial(config) if isinstance(config, type) else None
    if _OBJECT_KEY in config:
        raise UserError(
            f"{setting} was the Python object {config[_OBJECT_KEY]}, which cannot be stored in a "
            "run directory. To resume, call sarmtl.fit again with the same arguments and the "
            "same out=DIR."
        )
    constructor_key = "_target_" if "_target_" in config else "name"
    reserved_keys = "_partial_", "_convert_", constructor_key
    arguments = {
        key: instantiate_targets(f"{setting}.{key}", value)
        for key, value in config.items()
        if key not in reserved_keys
    }
    if "_target_" in config:
        return partial(_import_target(setting, config["_target_"]), **arguments)
    if config.get("name") not in built_in:
        choices = f"one of {', '.join(built_in)}, or " if built_in else ""
        raise UserError(f"{setting} must be {choices}a mapping with a _target_, not {config}.")
    return partial(built_in[config["name"]], **arguments)


def create_component(
    setting: str, config: Component, built_in: Mapping[str, Callable[..., Any]] | None = None
) -> Any:
    """Instantiate the component that `config` specifies. See `create_factory` for the arguments."""
    factory = create_factory(setting, config, built_in or {})
    if factory is None:
        return config
    if isinstance(config, Mapping) and config.get("_partial_"):
        return factory
    try:
        return factory()
    except (TypeError, ValueError) as error:
        raise UserError(f"The settings of {setting} are not valid: {error}") from error


def instantiate_targets(setting: str, value: Any) -> Any:
    """Return the nested `value` with each mapping that has a `_target_` instantiated."""
    if isinstance(value, list):
        return [instantiate_targets(setting, item) for item in value]
    if not isinstance(value, Mapping):
        return value
    if _is_object_config(value):
        return create_component(setting, value)
    return {key: instantiate_targets(f"{setting}.{key}", item) for key, item in value.items()}
