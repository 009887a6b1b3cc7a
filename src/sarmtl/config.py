"""Composition of settings with Hydra, from the command line or from Python."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from sarmtl.components import convert_to_plain_data
from sarmtl.errors import UserError
from sarmtl.settings import (
    CONFIG_DIRECTORY,
    Settings,
    flatten_settings,
    merge_settings,
    validate_settings,
)

_NON_SETTING_KEYS = ("paper", "resume", "objective", "hydra")
_CONFIG_GROUPS = ("experiment", "model", "recipe", "transfer", "weighting", "method", "paper")


def _register_defaults() -> None:
    """Register the defaults of `Settings` with Hydra, and the sections that a recipe can reset."""
    defaults = Settings().as_plain_data()
    store = ConfigStore.instance()
    store.store("all", defaults | {"weighting": {}, "method": {}}, "defaults", "_global_")
    for section in ("recipe", "augment"):
        store.store(section, defaults[section], "defaults", section)


_register_defaults()


def _list_overridden_keys(hydra_config: Any) -> list[str]:
    return [text.lstrip("+").partition("=")[0] for text in hydra_config.overrides.task]


def _drop_inherited_model_arguments(
    model: dict[str, Any], hydra_config: Any, changes: Mapping[str, Any]
) -> None:
    """Delete the arguments that `model` inherited from the config file of a different backbone."""
    path = CONFIG_DIRECTORY / "model" / f"{hydra_config.runtime.choices.model}.yaml"
    content = yaml.safe_load(path.read_bytes()) if path.is_file() else {}
    defaults: Any = content.get("model", content)
    if defaults.get("name") == model.get("name"):
        return
    overridden_keys = _list_overridden_keys(hydra_config)
    for key in defaults.keys() - {"name", *changes}:
        if model.get(key) == defaults[key] and f"model.{key}" not in overridden_keys:
            del model[key]


def _resolve_weights_path(model: dict[str, Any]) -> dict[str, Any]:
    """Return the model settings with `weights` as an absolute path, if it names a weights file."""
    if not model.get("weights"):
        return model
    from sarmtl.models import select_initialisation_options  # torch is slow to import.

    if "weights" not in select_initialisation_options(model):
        return model
    return model | {"weights": str(Path(model["weights"]).expanduser().absolute())}


def convert_to_settings(
    cfg: DictConfig, hydra_config: Any, changes: Mapping[str, Any] | None = None
) -> Settings:
    """Convert a Hydra config to validated settings with absolute paths.

    Args:
        cfg: The composed config.
        hydra_config: The `hydra` node of the same composition.
        changes: Nested settings that override `cfg`. They may contain Python objects.

    Raises:
        UserError: If the settings are not valid.
    """
    try:
        content: Any = OmegaConf.to_container(cfg, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise UserError(f"These settings are not valid: {error}") from error
    content = {key: value for key, value in content.items() if key not in _NON_SETTING_KEYS}
    changes = dict(changes or {})
    content = merge_settings(content, changes)
    if isinstance(content["model"], dict):
        _drop_inherited_model_arguments(content["model"], hydra_config, changes.get("model", {}))
    transfer = content["transfer"]
    if isinstance(transfer, dict) and transfer.get("name") == "finetune" and transfer.get("source"):
        from sarmtl.experiment.fine_tuning import inherit_source_settings  # It imports Lightning.

        explicit_keys = {*_list_overridden_keys(hydra_config), *flatten_settings(changes)}
        content = inherit_source_settings(content, explicit_keys)
    return _resolve_paths(validate_settings(content))


def _resolve_paths(settings: Settings) -> Settings:
    """Return `settings` with absolute paths, and with the protocol's full name."""
    # Imported here, so that an invalid setting is reported before NumPy is loaded.
    from sarmtl.datasets.protocols import load_protocol
    from sarmtl.loading.splits import resolve_data_paths

    paths = settings.transfer.model_dump(include={"source", "optical"}, exclude_none=True)
    absolute_paths = {key: str(Path(path).expanduser().absolute()) for key, path in paths.items()}
    return settings.model_copy(
        update={
            "model": _resolve_weights_path(settings.model),
            "data": resolve_data_paths(settings.data),
            "protocol": load_protocol(settings.protocol, settings.data).name,
            "transfer": settings.transfer.model_copy(update=absolute_paths),
        }
    )


def _convert_to_builtin_types(value: Any) -> Any:
    """Convert nested paths, tuples and NumPy scalars to built-in types. Keep other objects."""
    if isinstance(value, Mapping):
        return {key: _convert_to_builtin_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_convert_to_builtin_types(item) for item in value]
    is_array_scalar = getattr(value, "ndim", None) == 0
    if is_array_scalar or isinstance(value, PathLike):
        return convert_to_plain_data(value)
    return value


def _compose_config(overrides: Sequence[str], config_dir: str | PathLike[str] | None) -> DictConfig:
    """Compose the config, preserving any global Hydra instance of the calling program."""
    overrides = list(overrides)
    if config_dir:
        overrides.append(f"hydra.searchpath=['file://{Path(config_dir).absolute()}']")
    previous_hydra = GlobalHydra.instance().hydra
    GlobalHydra.instance().hydra = None
    try:
        with initialize_config_dir(str(CONFIG_DIRECTORY), version_base="1.3"):
            return compose("config", overrides, return_hydra_config=True)
    except HydraException as error:
        raise UserError(str(error).partition("\n\nConfig search path")[0]) from error
    finally:
        GlobalHydra.instance().hydra = previous_hydra


def compose_settings(
    *overrides: str, config_dir: str | PathLike[str] | None = None, **changes: Any
) -> Settings:
    """Compose settings as the command line does. See `sarmtl.fit` for the arguments."""
    changes = _convert_to_builtin_types(changes)
    choices = {}
    for group in _CONFIG_GROUPS:
        if isinstance(changes.get(group), str):
            choices[group] = changes.pop(group)
    # In a mapping such as model={"name": ...}, the name also selects the config file.
    for group in ("model", "recipe", "transfer", "weighting"):
        name = changes[group].get("name") if isinstance(changes.get(group), dict) else None
        if (CONFIG_DIRECTORY / group / f"{name}.yaml").exists():
            choices[group] = changes[group].pop("name")
    choice_overrides = [f"{group}={name}" for group, name in choices.items()]
    cfg = _compose_config([*choice_overrides, *overrides], config_dir)
    with open_dict(cfg):
        # The ${hydra:...} resolver is unavailable in the Compose API.
        if OmegaConf.is_interpolation(cfg, "name") and "hydra:" in str(cfg._get_node("name")):
            cfg.name = cfg.hydra.runtime.choices.experiment
        hydra_config = cfg.pop("hydra")
    return convert_to_settings(cfg, hydra_config, changes)
