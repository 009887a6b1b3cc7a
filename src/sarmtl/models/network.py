"""The network (input scaling, backbone and heads) and the specification that it is built from."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor, nn
from torch.nn import functional

from sarmtl.errors import UserError
from sarmtl.models import Backbone, build_backbone
from sarmtl.models.heads import LastFeatureHead
from sarmtl.settings import PixelSettings, Scaling
from sarmtl.task_names import RECOGNITION
from sarmtl.transforms.depression import DepressionRange, add_steep_offset
from sarmtl.transforms.scaling import InputScaling

Outputs = dict[str, Tensor]
EMBEDDING = "embedding"
"""The input (N, F) of the classifier's output layer, or else the mean of the last feature map."""
POOLED_MAP = "pooled_map"
"""The last feature map pooled to 3×3, which retains the position of each feature on the target."""
FEATURE_OUTPUTS = (EMBEDDING, POOLED_MAP)
POOLED_SIZE = 3


def concatenate_features(outputs: Outputs) -> Tensor:
    """Return the vectors (N, E) on which familiarity is measured, from the `FEATURE_OUTPUTS`."""
    return torch.cat([outputs[name].float() for name in FEATURE_OUTPUTS], 1)


class NetworkSpec(BaseModel):
    """The specification from which a network is rebuilt: plain data, with no import paths.

    Attributes:
        model: The backbone's registry `name` and its constructor arguments.
        tasks: Constructor arguments of each task, by registry name.
        crop: Edge length of the input, in pixels.
        in_channels: Number of input channels.
        channels: Format of the input channels, and the bands of a file that they are read from.
        polarisations: Names of those bands, if the data set provided them.
        scaling: Settings of the input scaling.
        mirror: Whether the default test-time views include mirrored ones.
        turn: The default test-time views include rotations by ± this many degrees. 0 for none.
        shift_turned: Whether each rotated view is also shifted by a few pixels.
        shrink: Factor by which the training chips were downscaled. Inference inputs are too.
        depression: Range of the training depression angles. Other chips are stretched to match it.
        steep: Whether training used `augment.steep`. `add_steep_offset` then applies to steep
            inputs too.
        covered_depression: Range of depression angles that the recipe covers. A chip outside it
            never has the status `ok`.
        transposed: Whether the training files were stored transposed, as SAMPLE's are. Arrays and
            files from no known data set are then assumed to be transposed too.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    model: dict[str, Any]
    tasks: dict[str, dict[str, Any]]
    crop: int
    in_channels: int = 1
    channels: PixelSettings = PixelSettings()
    polarisations: list[str] | None = None
    scaling: Scaling = Scaling()
    mirror: bool = False
    turn: float = 0
    shift_turned: bool = False
    shrink: float = 1
    depression: DepressionRange | None = None
    steep: bool = False
    covered_depression: DepressionRange | None = None
    transposed: bool = False

    @property
    def classes(self) -> list[str]:
        """Class names of the recognition task."""
        return list(self.tasks[RECOGNITION]["classes"])


class Network(nn.Module):
    """A multi-task network that maps chips (N, C, crop, crop), at any gain, to task outputs."""

    def __init__(
        self, spec: NetworkSpec, head_factories: Mapping[str, Callable[[Backbone, int], nn.Module]]
    ) -> None:
        """Build the network, and check it with one forward pass.

        Args:
            spec: Specification of the network.
            head_factories: For each task name, a function that builds the head from the backbone
                and the edge length of its last feature map.

        Raises:
            UserError: If the backbone or a head fails at the crop size of `spec`.
        """
        super().__init__()
        self.spec = spec
        self.scaling = InputScaling(spec.scaling, spec.channels.channels)
        self.backbone = build_backbone(
            in_channels=spec.in_channels, network_crop_size=spec.crop, **spec.model
        )
        self.heads = nn.ModuleDict()
        dummy_input = torch.zeros(1, spec.in_channels, spec.crop, spec.crop)
        try:
            with torch.no_grad():
                feature_maps = self.backbone.eval()(dummy_input)
                for name, build_head in head_factories.items():
                    self.heads[name] = build_head(self.backbone, feature_maps[-1].shape[-1]).eval()
                    self.heads[name](dummy_input, feature_maps)
        except RuntimeError as error:
            raise UserError(
                f"{spec.model['name']} does not run at data.crop={spec.crop}: {error}"
            ) from error
        self.train()

    def scale_input(self, chips: Tensor) -> Tensor:
        """Normalise crops (N, C, crop, crop) of any gain for `compute_outputs`."""
        return self.scaling(chips)  # type: ignore[no-any-return]

    def mark_steep_chips(self, scaled_chips: Tensor, steep: Tensor | None) -> Tensor:
        """Return `scaled_chips` with the offset that marks the chips flagged in `steep` (N,)."""
        return add_steep_offset(scaled_chips, steep)

    def compute_feature_maps(self, scaled_chips: Tensor) -> list[Tensor]:
        """Run the backbone on already scaled chips."""
        return list(self.backbone(scaled_chips))

    def compute_outputs(
        self, scaled_chips: Tensor, names: Collection[str] | None = None
    ) -> Outputs:
        """Run the backbone and the heads on already scaled chips.

        Args:
            scaled_chips: The result of `scale_input`.
            names: The outputs to compute, by default every task. With recognition, they may
                include `EMBEDDING` and `POOLED_MAP`.
        """
        names = self.heads.keys() if names is None else names
        feature_maps = self.backbone(scaled_chips)
        outputs = {}
        features = None
        for name, head in self.heads.items():
            if name == RECOGNITION and EMBEDDING in names and isinstance(head, LastFeatureHead):
                outputs[name], features = head.compute_output_and_features(
                    scaled_chips, feature_maps
                )
            elif name in names:
                outputs[name] = head(scaled_chips, feature_maps)
        if EMBEDDING in names:
            outputs[EMBEDDING] = feature_maps[-1].mean((2, 3)) if features is None else features
        if POOLED_MAP in names:
            pooled_map = functional.adaptive_avg_pool2d(feature_maps[-1].float(), POOLED_SIZE)
            outputs[POOLED_MAP] = pooled_map.flatten(1)
        return outputs

    def forward(
        self,
        chips: Tensor,
        tasks: Collection[str] | None = None,
        steep: Tensor | None = None,
        *,
        with_embedding: bool = False,
    ) -> Outputs:
        """Return the output of each head, by task name.

        Args:
            chips: Unscaled crops (N, C, crop, crop).
            tasks: Names of the tasks to compute. Defaults to all.
            steep: The `steep` mask (N,) of a training batch, if it has one.
            with_embedding: Whether to add the classifier's penultimate features as `embedding`.
                This requires the recognition task.
        """
        names = list(self.spec.tasks if tasks is None else tasks)
        if with_embedding:
            names.append(EMBEDDING)
        return self.compute_outputs(self.mark_steep_chips(self.scale_input(chips), steep), names)

    def compute_features_and_logits(self, scaled_chips: Tensor) -> tuple[Tensor, Tensor]:
        """Return the penultimate features (N, F) and the class logits of already scaled chips."""
        outputs = self.compute_outputs(scaled_chips, [RECOGNITION, EMBEDDING])
        return outputs[EMBEDDING], outputs[RECOGNITION]

    def get_output_layer(self, task: str) -> nn.Module | None:
        """Return the output layer of the task's head if that is a `LastFeatureHead`, else None."""
        head = self.heads[task]
        return head.output_layer if isinstance(head, LastFeatureHead) else None
