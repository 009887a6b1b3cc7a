"""ONNX export (`sarmtl export`), verified against the PyTorch outputs."""

import json
import logging
import warnings
from contextlib import suppress
from pathlib import Path
from typing import override

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor, nn

from sarmtl.checkpoints.storage import compute_model_fingerprint, load_network
from sarmtl.data.channels import arrange_channels
from sarmtl.data.cropping import crop_centre
from sarmtl.datasets.mstar.simulated import SimulatedMstar
from sarmtl.errors import UserError
from sarmtl.inference.pipeline import Pipeline, get_input_intensity_scale
from sarmtl.io.storage import check_paths_available, write_bytes
from sarmtl.models.network import NetworkSpec
from sarmtl.ood.statuses import FAMILIARITY, STATUS, STATUSES
from sarmtl.task_names import SEGMENTATION
from sarmtl.tasks.segmentation import LABEL_NAMES
from sarmtl.tasks.tta import get_default_views

log = logging.getLogger(__name__)

OPSET = 18
_TOLERANCE = 1e-3  # Absolute for outputs up to 1, such as probabilities; relative for larger ones.
_IMAGE_INPUT = "magnitudes"
_DEPRESSION_INPUT = "depression"
_TRACING_DEPRESSION = 45.0  # Example value of the depression input for tracing, in degrees.


class _ExportWrapper(nn.Module):
    """A pipeline whose outputs are a tuple, with each task's `export` instead of its `predict`."""

    def __init__(self, pipeline: Pipeline) -> None:
        super().__init__()
        self.pipeline = pipeline
        self.spec = pipeline.network.spec
        self.ood_output_names = [STATUS, FAMILIARITY] if pipeline.status_head else []

    @override
    def forward(self, chips: Tensor, depression: Tensor | None = None) -> tuple[Tensor, ...]:
        pipeline = self.pipeline
        outputs = pipeline.compute_outputs(
            pipeline.preprocess_chips(chips),
            depression,
            pipeline.tasks,
            get_default_views(self.spec),
        )
        outputs = pipeline.restore_orientation(outputs)
        task_outputs = [task.export(outputs[name]) for name, task in pipeline.tasks.items()]
        return *task_outputs, *(outputs[name] for name in self.ood_output_names)


def _create_probe_batch(spec: NetworkSpec) -> np.ndarray:
    """Create simulated crops (N, C, crop, crop) in the network's channel format.

    Additional bands are shifted copies of the first. The last crop is all zeros, to expose any
    division by zero.
    """
    dataset = SimulatedMstar.from_protocol(None, 1)
    channel_format = spec.channels.channels
    channels_per_band = 1 if channel_format == "magnitude" else 2
    band_count = spec.in_channels // channels_per_band

    def replicate_bands(array: np.ndarray) -> np.ndarray:
        return np.concatenate([np.roll(array, band, 1) for band in range(band_count)])

    crops = []
    for chip in dataset.records[::5]:  # Every fifth chip, to keep the batch small.
        magnitudes, phases, _ = dataset.read(chip).read_chip().map_arrays(replicate_bands)
        crops.append(crop_centre(arrange_channels(magnitudes, phases, channel_format), spec.crop))
    return np.array([*crops, np.zeros_like(crops[0])], np.float32)


def _replace_node_inputs(graph: onnx.GraphProto, old_name: str, new_name: str) -> None:
    """Make every node that reads the value `old_name` read `new_name` instead."""
    for node in graph.node:
        node.input[:] = [new_name if name == old_name else name for name in node.input]


def _prepend_nodes(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> None:
    for index, node in enumerate(nodes):
        graph.node.insert(index, node)


def _add_input_validation(graph: onnx.GraphProto, *, is_magnitude: bool) -> None:
    """Make the graph reject NaN, infinity and negative magnitudes, as `Model.predict` does.

    ONNX has no assertion operator. However, a runtime reports the name of a Gather node whose
    index is out of range, so that name carries the error message.
    """
    make_node = onnx.helper.make_node
    max_value = float(np.finfo(np.float32).max)
    min_value = 0.0 if is_magnitude else -max_value
    _replace_node_inputs(graph, _IMAGE_INPUT, "checked")
    nodes = [
        make_node("Constant", [], ["check_zero"], value_floats=[0.0]),
        make_node("Constant", [], ["check_min"], value_floats=[min_value]),
        make_node("Constant", [], ["check_max"], value_floats=[max_value]),
        make_node("GreaterOrEqual", [_IMAGE_INPUT, "check_min"], ["check_above"]),
        make_node("LessOrEqual", [_IMAGE_INPUT, "check_max"], ["check_below"]),
        make_node("And", ["check_above", "check_below"], ["check_valid"]),
        make_node("Not", ["check_valid"], ["check_invalid"]),
        make_node("Cast", ["check_invalid"], ["check_flags"], to=onnx.TensorProto.INT64),
        make_node("ReduceMax", ["check_flags"], ["check_index"], keepdims=0),
        make_node(
            "Gather",
            ["check_zero", "check_index"],
            ["check_passed"],
            "magnitudes must not be negative or NaN or infinite; "
            "convert decibels with 10 ** (x / 20)",
        ),
        make_node("Add", [_IMAGE_INPUT, "check_passed"], ["checked"]),
    ]
    _prepend_nodes(graph, nodes)


def _make_depression_optional(graph: onnx.GraphProto, default_depression: float) -> None:
    """Allow the depression input to be omitted, or to be one value for the whole batch."""
    helper = onnx.helper
    make_node = helper.make_node

    def build_branch(node: onnx.NodeProto) -> onnx.GraphProto:
        name = node.output[0]
        output = helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None])
        return helper.make_graph([node], name, [], [output])

    _replace_node_inputs(graph, _DEPRESSION_INPUT, "depression_per_chip")
    input_node = make_node("OptionalGetElement", [_DEPRESSION_INPUT], ["depression_input"])
    default_node = make_node(
        "Constant", [], ["depression_default"], value_floats=[default_depression]
    )
    nodes = [
        make_node("OptionalHasElement", [_DEPRESSION_INPUT], ["has_depression"]),
        make_node(
            "If",
            ["has_depression"],
            ["depression_selected"],
            then_branch=build_branch(input_node),
            else_branch=build_branch(default_node),
        ),
        make_node("Shape", [_IMAGE_INPUT], ["depression_count"], end=1),
        make_node("Expand", ["depression_selected", "depression_count"], ["depression_per_chip"]),
    ]
    _prepend_nodes(graph, nodes)
    tensor_type = helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, ["batch_or_1"])
    graph.input[1].type.CopyFrom(helper.make_optional_type_proto(tensor_type))


def _convert_to_onnx(
    module: _ExportWrapper, example_batch: np.ndarray, metadata: dict[str, object]
) -> bytes:
    """Trace `module` on `example_batch` and return the serialised ONNX model."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    spec = module.spec
    inputs = {_IMAGE_INPUT: torch.from_numpy(example_batch)}
    if spec.depression:
        inputs[_DEPRESSION_INPUT] = torch.full((len(example_batch),), _TRACING_DEPRESSION)
    task_output_names = [task.onnx_name or name for name, task in module.pipeline.tasks.items()]
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        # Both inputs deliberately share the `batch` axis name.
        warnings.filterwarnings("ignore", ".*The axis name: batch")
        program = torch.onnx.export(
            module,
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=task_output_names + module.ood_output_names,
            dynamic_shapes=({0: "batch"},) * len(inputs),
            opset_version=OPSET,
            dynamo=True,
            optimize=False,  # The optimiser deletes `x + 1e-8`, which guards against division by 0.
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    graph = model.graph
    for proto in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        proto.ClearField("metadata_props")  # This field contains local file paths.
    if spec.depression:
        _make_depression_optional(graph, spec.depression[0])
    is_non_negative = get_input_intensity_scale(spec) in ("magnitude", "square_root")
    _add_input_validation(
        graph, is_magnitude=is_non_negative and spec.channels.channels == "magnitude"
    )
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    return bytes(model.SerializeToString())


def _read_existing_export(path: Path, checkpoint_fingerprint: str) -> bytes | None:
    """Return the contents of a previous export of this checkpoint, or None if `path` is unused.

    Raises:
        UserError: If `path` exists but is not an export of this checkpoint.
    """
    with suppress(Exception):  # A file that fails to parse is not an export of this checkpoint.
        data = path.read_bytes() if path.is_file() else b""
        metadata = {entry.key: entry.value for entry in onnx.load_from_string(data).metadata_props}
        if json.loads(metadata["checkpoint"]) == checkpoint_fingerprint:
            return data
    check_paths_available(path)
    return None


def _compute_max_difference(
    serialised_model: bytes, module: _ExportWrapper, probe_batch: np.ndarray
) -> float:
    """Return the largest difference between onnxruntime and PyTorch outputs; see `_TOLERANCE`."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # Errors only. It warns of each constant that it cannot fold.
    session = onnxruntime.InferenceSession(serialised_model, options, ["CPUExecutionProvider"])
    feeds = [{_IMAGE_INPUT: probe_batch}, {_IMAGE_INPUT: probe_batch[:1]}]
    if module.spec.depression:
        depressions = np.linspace(5, 60, len(probe_batch), dtype=np.float32)
        feeds.append({_IMAGE_INPUT: probe_batch, _DEPRESSION_INPUT: depressions})
    differences = []
    with torch.no_grad():
        for feed in feeds:
            onnx_outputs = session.run(None, feed)
            torch_outputs = module(*map(torch.from_numpy, feed.values()))
            for actual, expected in zip(onnx_outputs, torch_outputs, strict=True):
                scale = max(float(expected.abs().max()), 1)
                differences.append(np.abs(actual - expected.numpy()).max() / scale)
    return float(np.max(differences))  # Unlike the built-in `max`, this propagates NaN.


def export_onnx(run: Path, out: Path) -> None:
    """Export a trained network to ONNX after verifying its outputs on simulated chips.

    Args:
        run: Run directory, or its `model.ckpt`.
        out: Path of the ONNX file. An existing export of the same checkpoint is only verified.

    Raises:
        UserError: If `out` has another suffix or is an unrelated existing file, or if the
            onnxruntime and PyTorch outputs differ by more than the tolerance.
    """
    if out.suffix != ".onnx":
        raise UserError(f"--out must end in .onnx, but is {out}.")
    checkpoint_fingerprint = compute_model_fingerprint(run)
    existing_export = _read_existing_export(out, checkpoint_fingerprint)
    network, provenance = load_network(run)
    spec = network.spec
    ood_detector = provenance.ood_detector
    module = _ExportWrapper(Pipeline(network, ood_detector)).eval()
    probe_batch = _create_probe_batch(spec)
    profile = ood_detector.profile if ood_detector else None
    mask_label_count = spec.tasks.get(SEGMENTATION, {}).get("labels", 0)
    metadata: dict[str, object] = {
        "classes": spec.classes,
        "mask_labels": LABEL_NAMES[:mask_label_count],
        "statuses": STATUSES if ood_detector else [],
        "crop": spec.crop,
        "shrink": spec.shrink,
        "channels": spec.channels.channels,
        "intensity_scale": get_input_intensity_scale(spec),
        "pixel_spacing": profile.pixel_spacing if profile else None,
        "depression": spec.depression,
        "trained_on_simulated": provenance.simulated,
        "checkpoint": checkpoint_fingerprint,
    }
    serialised_model = existing_export or _convert_to_onnx(module, probe_batch[:2], metadata)
    difference = _compute_max_difference(serialised_model, module, probe_batch)
    if np.isnan(difference) or difference > _TOLERANCE:
        raise UserError(
            f"The outputs of onnxruntime and PyTorch differ by {difference:.2g}, above the "
            f"tolerance of {_TOLERANCE}, so nothing was written."
        )
    if existing_export:
        outcome = f"{out} already contains this model"
    else:
        write_bytes(out, serialised_model)
        outcome = f"Wrote {out}"
    log.info("%s. Its outputs are within %.1g of PyTorch's.", outcome, difference)
