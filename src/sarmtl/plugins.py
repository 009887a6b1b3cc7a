"""Loading of the plugin files in SARMTL_PLUGINS, and lookup in the registries that they extend."""

import importlib.util
import os
import sys
from collections.abc import Mapping
from pathlib import Path

from sarmtl.errors import UserError

# Source code of each imported plugin, by absolute path.
_plugin_sources_by_path: dict[str, bytes] = {}


def load_plugins() -> None:
    """Import each file in SARMTL_PLUGINS, unless it is unchanged since it was last imported.

    Each module is named after its file, so that `_target_: FILE.CLASS` resolves to its classes.
    """
    for name in filter(None, os.environ.get("SARMTL_PLUGINS", "").split(os.pathsep)):
        path = Path(name).expanduser().absolute()
        if not path.is_file():
            raise UserError(f"SARMTL_PLUGINS names {name}, which is not a file.")
        source = path.read_bytes()
        if _plugin_sources_by_path.get(str(path)) == source:
            continue
        spec = importlib.util.spec_from_loader(path.stem, None)
        assert spec
        module = importlib.util.module_from_spec(spec)
        module.__file__ = str(path)
        # A plugin must not shadow an installed module of the same name.
        is_name_taken = path.stem.isidentifier() and _has_name_conflict(path)
        module.__name__ = f"sarmtl_plugin_{path.stem}" if is_name_taken else path.stem
        sys.modules[module.__name__] = module
        exec(compile(source, path, "exec"), module.__dict__)
        _plugin_sources_by_path[str(path)] = source


def _has_name_conflict(path: Path) -> bool:
    """Return whether a module other than a plugin has the name of the file at `path`."""
    if path.stem in sys.modules:
        plugin_paths = [*_plugin_sources_by_path, str(path)]
        module_path = getattr(sys.modules[path.stem], "__file__", None)
        return module_path not in plugin_paths
    spec = importlib.util.find_spec(path.stem)
    return bool(spec and spec.origin and spec.origin != str(path))


def get_registered[Entry](category: str, registry: Mapping[str, Entry], name: str) -> Entry:
    """Load the plugins, and return the backbone, task or data set registered as `name`.

    Stored files contain only registry names, so loading them never executes code from them.

    Args:
        category: What the registry contains, such as "task", for the error message.
        registry: Entries by name.
        name: Name to look up.

    Raises:
        UserError: If `name` is not registered.
    """
    load_plugins()
    if name not in registry:
        raise UserError(
            f"No {category} is registered as {name}. Choose one of {', '.join(registry)}, or set "
            "SARMTL_PLUGINS to the Python file that registers it."
        )
    return registry[name]
