"""Load a backbone's initial weights from a file that any framework may have saved."""

import argparse
from collections.abc import Collection, Iterator, Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sarmtl.checkpoints.storage import check_finite, read_weights_file
from sarmtl.errors import UserError, format_bullets
from sarmtl.models import Backbone, select_initialisation_options
from sarmtl.notes import Note, NoteKind, create_note

_MAX_LISTED_KEYS = 5

_Key = tuple[str, ...]


def _generate_named_tensors(content: object, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor in nested mappings, with its dotted name."""
    if isinstance(content, Tensor):
        yield prefix.removesuffix("."), content
    elif isinstance(content, Mapping):
        for key, value in content.items():
            yield from _generate_named_tensors(value, f"{prefix}{key}.")


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Return the tensors of a safetensors or torch file by name, without executing its code.

    Raises:
        UserError: If the file is missing or damaged, or contains arbitrary Python objects.
    """
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    if not path.is_file():
        raise UserError(f"The weights file {path} does not exist.")
    if path.suffix != ".safetensors":
        # Many published checkpoints store their command-line arguments.
        with torch.serialization.safe_globals([argparse.Namespace]):
            return dict(_generate_named_tensors(read_weights_file(path)))
    try:
        return load_file(path)
    except SafetensorError as error:
        raise UserError(f"{path} is not a valid weights file: {error}") from error


def _split_name(name: str) -> _Key:
    """Split a tensor's name. timm's feature extractors rename `stages.0` to `stages_0`."""
    return tuple(name.replace("_", ".").split("."))


def _match_names(source_names: Collection[str], names: Collection[str]) -> dict[str, str]:
    """Return the source name of each of `names` that has one.

    The two sets may have different prefixes, such as `module.` or `state_dict.backbone.`.

    Raises:
        UserError: If two prefixes match equally many names.
    """
    components_by_level = zip(*(_split_name(name)[:-1] for name in names), strict=False)
    prefix_length = len(list(takewhile(lambda level: len(set(level)) == 1, components_by_level)))
    names_by_key = {_split_name(name)[prefix_length:]: name for name in names}
    matches_by_prefix: dict[_Key, dict[str, str]] = {}
    for source_name in source_names:
        key = _split_name(source_name)
        for start in range(len(key)):
            if name := names_by_key.get(key[start:]):
                matches_by_prefix.setdefault(key[:start], {})[name] = source_name
    best_count = max(map(len, matches_by_prefix.values()), default=0)
    best_prefixes = [
        prefix for prefix, matches in matches_by_prefix.items() if len(matches) == best_count
    ]
    if len(best_prefixes) > 1 and 2 * best_count > len(names):
        choices = format_bullets(".".join(prefix) for prefix in best_prefixes)
        raise UserError(f"model.weights holds several networks. Save only one of these:{choices}")
    return matches_by_prefix[best_prefixes[0]] if best_prefixes else {}


def _create_key_notes(names: Collection[str], description: str) -> list[Note]:
    if not names:
        return []
    listed_names = ", ".join(sorted(names)[:_MAX_LISTED_KEYS])
    ending = ", …" if len(names) > _MAX_LISTED_KEYS else "."
    return [create_note(NoteKind.TRAINING, len(names), f" {description}: {listed_names}{ending}")]


def _load_weights_file(backbone: Backbone, path: Path) -> list[Note]:
    """Copy the matching tensors of a weights file into `backbone`.

    Returns:
        Notes on the missing and the unexpected keys.

    Raises:
        UserError: If the file lacks half of the backbone's tensors, or one has another shape.
    """
    source = read_tensors(path)
    state = {
        name: tensor for name, tensor in backbone.state_dict().items() if tensor.is_floating_point()
    }
    source_names = _match_names(source, state)
    missing_names = sorted(state.keys() - source_names.keys())
    if 2 * len(missing_names) >= len(state):
        raise UserError(
            f"{path} has only {len(source_names)} of the backbone's {len(state)} tensors. Check "
            "the model settings. These are missing:"
            + format_bullets(missing_names, _MAX_LISTED_KEYS)
        )
    weights = {}
    for name, source_name in source_names.items():
        tensor, expected = source[source_name].float(), state[name]
        if tensor.shape != expected.shape:
            tensor = backbone.adapt_weights(name, tensor, expected)
        if tensor.shape != expected.shape:
            raise UserError(
                f"{source_name} has the shape {tuple(source[source_name].shape)} in {path}, but "
                f"the backbone needs {tuple(expected.shape)}. Check the model settings."
            )
        weights[name] = tensor
    check_finite(weights, path)
    backbone.load_state_dict(weights, strict=False)
    unexpected_names = {name for name, tensor in source.items() if tensor.is_floating_point()}
    unexpected_names -= set(source_names.values())
    return [
        *_create_key_notes(missing_names, "keys are missing from model.weights, and start random"),
        *_create_key_notes(unexpected_names, "unexpected keys of model.weights were ignored"),
    ]


def load_initial_weights(backbone: Backbone, model_settings: Mapping[str, Any]) -> list[Note]:
    """Apply `model.pretrained` or `model.weights`, unless the backbone's factory accepts them.

    Returns:
        Notes on the missing and the unexpected keys of a weights file.
    """
    options = select_initialisation_options(model_settings)
    if options.get("pretrained") and options.get("weights"):
        raise UserError("Set model.pretrained=true or model.weights=FILE, not both.")
    if options.get("pretrained"):
        backbone.load_pretrained_weights()
    elif options.get("weights"):
        return _load_weights_file(backbone, Path(options["weights"]).expanduser())
    return []
