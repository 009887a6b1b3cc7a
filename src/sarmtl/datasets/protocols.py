"""Loading of protocols by name or from YAML files."""

from pathlib import Path
from typing import Annotated

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from sarmtl.data.protocol import FOLDERS_PROTOCOL, FilterProtocol, PredefinedSplit, Protocol
from sarmtl.datasets import sample
from sarmtl.datasets.mstar.protocol import PROTOCOL_FILES, MstarProtocol, wrap_in_list
from sarmtl.errors import UserError, format_validation_error
from sarmtl.settings import UNLABELLED_REST, Data

_Filter = dict[str, Annotated[list[str], BeforeValidator(wrap_in_list), Field(min_length=1)]]
_Filters = Annotated[list[_Filter], BeforeValidator(wrap_in_list)]


class _FilterProtocolSchema(BaseModel):
    """Schema of a protocol file that selects each split by metadata filters."""

    model_config = ConfigDict(extra="forbid")

    dataset: str | None = None
    train: _Filters | None = None  # Optional, because evaluation does not use it.
    test: _Filters
    val: _Filters | None = None
    unknown: _Filters | None = None


def load_protocol(name: str, data: Data | None = None) -> Protocol:
    """Load a built-in protocol by name, or a custom protocol from a YAML file.

    Args:
        name: Value of the `protocol` setting: a built-in name or a file path.
        data: Data settings. The SAMPLE protocol uses `measured` and `seed`.

    Raises:
        UserError: If the protocol does not exist, is invalid or conflicts with `data`.
    """
    data = data or Data()
    if name == sample.SAMPLE_PROTOCOL:
        includes_rest = data.unlabelled == UNLABELLED_REST
        return sample.SyntheticToMeasuredProtocol(
            data.measured, data.seed or 0, includes_rest=includes_rest
        )
    if data.measured:
        raise UserError(
            f"data.measured={data.measured:g} requires protocol={sample.SAMPLE_PROTOCOL}."
        )
    if name == sample.SAMPLE_ALL_PROTOCOL:
        sources = {"train": {"source": "synth"}, "test": {"source": "real"}}
        filters = _FilterProtocolSchema.model_validate(sources).model_dump(exclude_none=True)
        return FilterProtocol(name, filters, sample.SAMPLE_PROTOCOL)
    if name == FOLDERS_PROTOCOL:
        return PredefinedSplit()
    path = PROTOCOL_FILES.get(name, Path(name).expanduser())
    if not path.is_file():
        choices = ", ".join(
            [*PROTOCOL_FILES, sample.SAMPLE_PROTOCOL, sample.SAMPLE_ALL_PROTOCOL, FOLDERS_PROTOCOL]
        )
        raise UserError(f"Unknown protocol {name}. Choose one of {choices}, or a YAML file.")
    name = name if name in PROTOCOL_FILES else str(path.absolute())
    try:
        # Every value is read as a string, because YAML would parse the serial 010 as octal 8.
        content = {**yaml.load(path.read_bytes(), yaml.BaseLoader)}
        blocks = (block for value in content.values() for block in wrap_in_list(value))
        if any("serials" in block for block in blocks):
            return MstarProtocol(name, content)
        definition = _FilterProtocolSchema.model_validate(content)
    except (yaml.YAMLError, TypeError) as error:
        raise UserError(f"{path} is not a YAML protocol: {error}") from error
    except RecursionError as error:
        raise UserError(f"{path} is not a YAML protocol: it is nested too deeply.") from error
    except ValidationError as error:
        raise UserError(
            f"{path} is not a valid protocol:{format_validation_error(error)}"
        ) from error
    filters = definition.model_dump(exclude={"dataset"}, exclude_none=True)
    return FilterProtocol(name, filters, definition.dataset)
