"""A network that averages the outputs of several trained networks."""

from collections.abc import Collection, Iterator, Sequence
from typing import override

import torch
from torch import Tensor, nn
from torch.nn import functional

from sarmtl.errors import UserError
from sarmtl.models.network import FEATURE_OUTPUTS, Network, NetworkSpec, Outputs
from sarmtl.task_names import RECOGNITION
from sarmtl.transforms.depression import add_steep_offset

ENSEMBLE = "ensemble"
# The members must agree on these fields, which determine how files become crops.
_INPUT_FIELDS = ("in_channels", "channels", "polarisations", "shrink", "transposed", "depression")


def _pad_symmetrically(images: Tensor, size: int) -> Tensor:
    """Pad `images` (N, C, S, S) with zeros to `size`, or crop them if `size` is smaller."""
    return functional.pad(images, [(size - images.shape[-1]) // 2] * 4)


def create_ensemble_spec(specs: Sequence[NetworkSpec]) -> NetworkSpec:
    """Return the specification of an ensemble of the networks with `specs`.

    It has the largest crop, and only the tasks and test-time views that all members share. With
    different crops, it has only recognition.

    Raises:
        UserError: If the members differ in their classes or their input format.
    """
    first = specs[0]
    for number, spec in enumerate(specs, 1):
        for field in "classes", *_INPUT_FIELDS:
            if getattr(spec, field) != getattr(first, field):
                raise UserError(
                    f"The members of an ensemble must have the same {field}, but member 1 has "
                    f"{getattr(first, field)} and member {number} has {getattr(spec, field)}."
                )
    tasks = {
        name: arguments
        for name, arguments in first.tasks.items()
        if name == RECOGNITION
        or all(spec.tasks.get(name) == arguments and spec.crop == first.crop for spec in specs)
    }
    covered_depression = None
    if ranges := [spec.covered_depression for spec in specs if spec.covered_depression]:
        covered_depression = max(low for low, _ in ranges), min(high for _, high in ranges)
    return first.model_copy(
        update={
            "model": {"name": ENSEMBLE, "members": [spec.model_dump() for spec in specs]},
            "tasks": tasks,
            "crop": max(spec.crop for spec in specs),
            "mirror": all(spec.mirror for spec in specs),
            "turn": min(spec.turn for spec in specs),
            "shift_turned": all(spec.shift_turned for spec in specs),
            "covered_depression": covered_depression,
            "steep": any(spec.steep for spec in specs),
        }
    )


class Ensemble(Network):
    """The mean of its members' outputs, such as logits. Its features are theirs, concatenated.

    Each member scales the input in its own way, so the scaled chips hold one copy per member along
    the channel axis.
    """

    def __init__(self, spec: NetworkSpec, members: Sequence[Network]) -> None:
        """Combine `members`, whose specifications gave `spec` in `create_ensemble_spec`."""
        nn.Module.__init__(self)  # It has no backbone or heads of its own.
        self.spec = spec
        self.members = nn.ModuleList(members)

    def _list_members(self) -> list[Network]:
        return [member for member in self.members if isinstance(member, Network)]

    @override
    def scale_input(self, chips: Tensor) -> Tensor:
        scaled_copies = [
            member.scale_input(_pad_symmetrically(chips, member.spec.crop))
            for member in self._list_members()
        ]
        return torch.cat([_pad_symmetrically(copy, self.spec.crop) for copy in scaled_copies], 1)

    def _split_input(self, scaled_chips: Tensor) -> Iterator[tuple[Network, Tensor]]:
        return zip(self._list_members(), scaled_chips.chunk(len(self.members), 1), strict=True)

    @override
    def mark_steep_chips(self, scaled_chips: Tensor, steep: Tensor | None) -> Tensor:
        marked_copies = [
            add_steep_offset(copy, steep if member.spec.steep else None)
            for member, copy in self._split_input(scaled_chips)
        ]
        return torch.cat(marked_copies, 1)

    @override
    def compute_outputs(
        self, scaled_chips: Tensor, names: Collection[str] | None = None
    ) -> Outputs:
        shared_names = [*self.spec.tasks, *FEATURE_OUTPUTS]
        names = (
            self.spec.tasks if names is None else [name for name in shared_names if name in names]
        )
        member_outputs = [
            member.compute_outputs(_pad_symmetrically(copy, member.spec.crop), names)
            for member, copy in self._split_input(scaled_chips)
        ]
        outputs = {}
        for name in names:
            values = [output[name] for output in member_outputs]
            is_feature = name in FEATURE_OUTPUTS
            outputs[name] = torch.cat(values, 1) if is_feature else torch.stack(values).mean(0)
        return outputs

    @override
    def compute_feature_maps(self, scaled_chips: Tensor) -> list[Tensor]:
        return [
            feature_map
            for member, copy in self._split_input(scaled_chips)
            for feature_map in member.compute_feature_maps(
                _pad_symmetrically(copy, member.spec.crop)
            )
        ]
