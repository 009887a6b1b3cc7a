"""The type, default and meaning of every setting. Settings are validated before data is read.

Hydra's defaults and `docs/settings.md` are both generated from these classes.
"""

from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from sarmtl.components import Component, convert_to_plain_data
from sarmtl.errors import UserError, format_validation_error

# Hydra's config files are inside the package in a wheel, and at the root of a source checkout.
_PACKAGED_CONFIG = Path(__file__).resolve().with_name("conf")
CONFIG_DIRECTORY = (
    _PACKAGED_CONFIG if _PACKAGED_CONFIG.is_dir() else _PACKAGED_CONFIG.parents[2] / "conf"
)

SIMULATED = "simulated"  # Value of data.root that selects simulated chips.
DERIVED_MASKS = "derived"  # Value of data.masks that derives the masks from the images.
UNLABELLED_REST = (
    "rest"  # Value of data.unlabelled that selects the chips that subsampling excludes.
)
MAX_CROPS_PER_EPOCH = 10_000_000

_MAX_DECIBEL_RANGE = 700  # The widest range of magnitudes that float32 can represent.
_PRECISIONS = ("auto", "32", "32-true", "bf16", "bf16-mixed", "16", "16-mixed")
_RESULT_INDEPENDENT_SETTINGS = ("trainer.enable_progress_bar", "trainer.logger")


def _parse_fraction(value: object) -> object:
    """Convert a string such as "1/32" to a float."""
    try:
        return float(Fraction(value)) if isinstance(value, str) else value
    except ZeroDivisionError as error:
        raise ValueError("divides by zero") from error


def _wrap_index_or_name_in_list(value: object) -> object:
    """Wrap an integer, or a string other than "all", in a list."""
    return [value] if isinstance(value, int | str) and value != "all" else value


def _wrap_number_in_list(value: object) -> object:
    """Wrap a number in a list."""
    return [value] if isinstance(value, int | float) else value


def _convert_nan_to_string(value: object) -> object:
    """Store NaN as a string, because it is not valid JSON and does not equal itself."""
    return "nan" if str(value).lower() == "nan" else value


Proportion = Annotated[float, BeforeValidator(_parse_fraction)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
CropSize = Annotated[int, Field(ge=16, le=1024, multiple_of=2)]
ChannelFormat = Literal["magnitude", "magnitude_phase", "real_imaginary"]
Bands = Annotated[
    list[NonNegativeInt] | Literal["all"] | None, BeforeValidator(_wrap_index_or_name_in_list)
]
IntensityScale = Literal["magnitude", "power", "square_root", "decibels", "complex"]
PixelSpacing = Annotated[
    Annotated[list[PositiveFloat], Field(min_length=1, max_length=2)] | None,
    BeforeValidator(_wrap_number_in_list),
]


class Section(BaseModel):
    """An immutable group of settings. Each component receives only the section that it needs."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )


class PixelSettings(Section):
    """Interpretation of a file's pixel values, and conversion of its bands to channels."""

    channels: ChannelFormat = "magnitude"
    """Input channels: `magnitude`, or two per complex band with `magnitude_phase` or
    `real_imaginary`."""
    bands: Bands = None
    """Bands or pages to read from multi-band files: a zero-based index, a list, or `all`."""
    intensity_scale: IntensityScale | None = None
    """Scale of the pixel values in files that specify none: `magnitude`, `power`, `square_root`,
    `decibels` or `complex`."""
    decibel_range: float | None = Field(default=None, gt=0, le=_MAX_DECIBEL_RANGE)
    """For decibels stored as grey levels, the range in dB from black to the brightest pixel."""
    nodata: Annotated[float | Literal["nan"] | None, BeforeValidator(_convert_nan_to_string)] = None
    """Value that marks invalid pixels, such as `-9999`, `0` or `nan`."""
    pixel_spacing: PixelSpacing = None
    """Pixel spacing in metres for files that specify none: one number, or `[rows,columns]`."""
    use_metadata: bool = True
    """Use the units, no-data values, alpha bands and pixel spacings in file metadata."""

    @model_validator(mode="after")
    def _check_decibel_range(self) -> Self:
        if self.decibel_range and self.intensity_scale != "decibels":
            raise ValueError("decibel_range needs intensity_scale=decibels")
        return self

    def has_default_encoding(self) -> bool:
        """Return whether a single-band file without metadata is read with no conversion."""
        is_one_band = not isinstance(self.bands, list) or len(self.bands) == 1
        is_magnitude = self.channels == "magnitude" and self.intensity_scale is None
        return is_one_band and is_magnitude and self.nodata is None

    def extract_pixel_settings(self) -> "PixelSettings":
        """Return a copy with only the fields of `PixelSettings`, omitting those of subclasses."""
        return PixelSettings(**self.model_dump(include=set(PixelSettings.model_fields)))


class DatasetOptions(Section):
    """Constructor arguments of the data set. An argument that it does not accept is an error."""

    class_level: PositiveInt | None = None
    """Class directories: the directory level that names the class, if it is ambiguous."""
    variable: str | None = None
    """MATLAB, HDF5 and `.npz` files: the name of the image array, if it is ambiguous."""
    labels: str | None = None
    """Stacked arrays: the name of the label array, if it is ambiguous."""
    chip_axis: Literal["first", "last"] | None = None
    """Stacked arrays: the axis that indexes chips, `first` or `last`, if it is ambiguous."""
    index_base: Literal[0, 1] | None = None
    """Stacked arrays: the index of the first class and chip, `0` or `1`, if it is ambiguous."""
    rendering: str | None = None
    """Image variant to read. SAMPLE: `qpm`, `decibel` or `complex`. OpenSARShip: `Patch`,
    `Patch_Cal` or `Patch_Uint8`."""
    polarisations: Annotated[list[str] | None, BeforeValidator(_wrap_index_or_name_in_list)] = None
    """OpenSARShip and Sentinel-1: the polarisations to use as channels, such as `[VH,VV]`.
    Defaults to those common to all chips."""


class DuplicateSettings(Section):
    """Handling of duplicate images."""

    near_copies: Literal["once", "together"] = "once"
    """Lossy duplicates of an image: `once` keeps one, and `together` keeps all in one split."""
    conflicts: Literal["refuse", "leave_out"] = "refuse"
    """Images labelled with two classes: `refuse` raises an error, and `leave_out` excludes and
    lists them."""


class SplitSettings(Section):
    """Random subsampling and splitting of the chips."""

    fraction: Proportion = Field(default=1, gt=0, le=1)
    """Fraction of each class's training chips to sample, such as `0.25` or `1/4`."""
    per_class: PositiveInt | None = None
    """Number of training chips to sample per class."""
    val_fraction: Proportion = Field(default=0, ge=0, lt=1)
    """Fraction of training chips held out for epoch selection and hyperparameter search."""
    calibration_fraction: Proportion = Field(default=0, ge=0, lt=1)
    """Fraction of training chips held out to calibrate confidence, if there is no validation
    split."""
    test_fraction: Proportion = Field(default=0.2, ge=0, lt=1)
    """Fraction of chips held out for testing, if the data has no predefined test split. With 0,
    the run has no score."""
    seed: Seed | None = None
    """Random seed for subsampling and splitting only. Defaults to the run's `seed`."""

    @model_validator(mode="after")
    def _check_subsampling(self) -> Self:
        if self.per_class and self.fraction < 1:
            raise ValueError("set data.per_class or data.fraction, not both")
        return self


class _SourceSettings(Section):
    root: str | None = None
    """Path of the chips, or `simulated`. Defaults to `$MSTAR_ROOT`, then `data/mstar`, then
    simulated chips."""
    masks: str | None = None
    """Path of the ground-truth masks, or `derived`. Defaults to `$MSTAR_MASKS`, then
    `data/masks`, then derived masks."""
    dataset: str = "auto"
    """Name of a registered data set, or `auto` to detect it from the files."""
    options: dict[str, Any] = {}
    """Constructor arguments of a custom data set, set with `+data.options.NAME=VALUE`."""
    crop: CropSize | Literal["auto"] = 88
    """Size in pixels of the network's square input. `auto` derives it from the chip sizes."""
    depression: float | None = Field(default=None, gt=0, lt=90)
    """Depression angle in degrees for chips whose headers and file names specify none."""
    unlabelled: str | None = None
    """Unlabelled chips for the `method`: a directory, or `rest` for the training chips that
    subsampling excludes."""
    clutter: str | None = None
    """Directory of scenes without targets, used as training background for `sarmtl detect`."""
    shrink: Annotated[float, Field(ge=1, le=16)] | Literal["auto"] = "auto"
    """Downscaling factor for the chips. `auto` downscales only data that was upscaled."""
    shadow: bool = True
    """Segment shadow as a separate class. `false` labels it as background, for binary masks."""
    simulated_chips: PositiveInt | None = None
    """Maximum number of simulated chips per vehicle and depression angle."""
    measured: Proportion = Field(default=0, ge=0, le=1)
    """For `protocol=sample`, the fraction K of training chips that are measured, not simulated."""
    unknown_classes: Annotated[list[str], BeforeValidator(_wrap_index_or_name_in_list)] = []
    """Classes to hold out of training, such as `m2` or `[m2,m35]`. Their test chips measure the
    rejection of unknown classes."""


class Data(DatasetOptions, DuplicateSettings, SplitSettings, PixelSettings, _SourceSettings):
    """Location, decoding and splitting of the chips."""


SteepAugmentationName = Literal[
    "steepen", "shorten_shadow", "scatterers", "fade", "occlude", "clutter", "shade"
]


class Augment(Section):
    """Random augmentation of training crops. Each is disabled unless a recipe sets it."""

    shift: int = Field(default=0, ge=0, le=256)
    """Maximum translation in pixels, in each direction."""
    rotate: float = Field(default=0, ge=0, le=180)
    """Maximum rotation in degrees, in each direction."""
    stretch: float = Field(default=0, ge=0, le=1)
    """Scale the range axis by a factor of up to 1 + `stretch`, or its reciprocal."""
    steepen: float = Field(default=0, ge=0, le=0.5)
    """Simulate a steeper depression in half the crops: targets shrink in range by up to this
    fraction, and shadows by more."""
    shorten_shadow: float = Field(default=0, ge=0, le=3)
    """In half the crops, shorten the shadow by a factor of up to 1 + `shorten_shadow`. The target
    is unchanged."""
    flip: bool = False
    """Mirror randomly in cross-range. The trained model also averages both views at test time."""
    scatterers: float = Field(default=0, ge=0, le=2)
    """Standard deviation of the logarithm of a smooth random gain on the target's returns."""
    fade: float = Field(default=0, ge=0, le=5)
    """In half the crops, reduce the target-to-clutter contrast by a factor of up to exp(`fade`)."""
    occlude: NonNegativeFloat = 0
    """Maximum width in pixels of a square of clutter that occludes half the crops."""
    clutter: NonNegativeFloat = 0
    """Maximum level of the clutter added to half the crops, relative to their mean magnitude."""
    grain: bool = False
    """Give added clutter the spatial correlation of real speckle, instead of independent pixels."""
    shade: float = Field(default=0, ge=0, le=4)
    """Maximum standard deviation of the log gain of uneven illumination in half the crops."""
    saturate: float = Field(default=1, ge=1)
    """Maximum random gain before clipping. 1 disables it."""
    gamma: float = Field(default=0, ge=0, lt=1)
    """Apply gamma correction with a random exponent within 1 ± `gamma`."""
    clip: float = Field(default=0, ge=0, le=0.5)
    """Fraction of each crop's pixels, the brightest, that are clipped to one level."""
    noise: float = Field(default=0, ge=0, le=1)
    """Maximum standard deviation of Gaussian noise on the square root of the magnitudes, relative
    to the peak. The minimum is a third of it."""
    extra: dict[str, Component] | list[Component] = {}
    """Custom augmentations, applied last and set with `+augment.extra.NAME._target_=...`."""
    steep: dict[SteepAugmentationName, float] | None = None
    """Augmentation overrides for half of each batch, which the network receives flagged as
    steep-depression views."""

    def create_steep_settings(self) -> "Augment":
        """Return the augmentation settings for the crops that simulate a steep depression."""
        overrides = {str(name): value for name, value in (self.steep or {}).items()}
        return self.model_copy(update={**overrides, "steep": None})

    @field_validator("steep")
    @classmethod
    def _check_steep_ranges(cls, steep: dict[SteepAugmentationName, float] | None) -> Any:
        if steep:
            cls.model_validate(steep)
        return steep


class Scaling(Section):
    """Normalisation of the network's input. It is stored in the checkpoint."""

    exponent: PositiveFloat = 0.5
    """Exponent applied to the magnitudes after division by the crop's maximum."""
    standardise: bool = True
    """Standardise each crop to mean 0 and variance 1 after the exponent. `false` resembles
    dividing 8-bit chips by 255."""
    despike: bool = False
    """Clip isolated bright pixels before scaling."""
    floor: float = Field(default=0, ge=0, le=1)
    """Threshold of a clutter-suppressed copy that is added to the input, as a fraction of the
    target's magnitude. 0 disables it."""


class Batching(Section):
    """Batch size, epoch length and class balancing."""

    batch_size: int = Field(default=32, ge=2, le=65536)
    """Number of crops per step, summed over all devices."""
    balance: bool = True
    """Sample the same number of crops from each class."""
    crops_per_class: int | None = Field(default=None, ge=1, le=MAX_CROPS_PER_EPOCH)
    """Number of crops per class per epoch. By default, an epoch has as many crops as chips."""
    least_crops: int = Field(default=1024, ge=0, le=MAX_CROPS_PER_EPOCH)
    """Minimum number of crops per epoch, unless `crops_per_class` is set."""


class Optimisation(Section):
    """The optimiser and its learning-rate schedule."""

    optimizer: Component = "muon"
    """Optimiser: `muon`, `adamw`, `adam`, `rmsprop`, `sgd`, or a `_target_`."""
    lr: PositiveFloat = 5e-3
    """Peak learning rate."""
    weight_decay: NonNegativeFloat = 0.05
    """Weight decay of kernels and matrices. Biases and batch-norm parameters are exempt."""
    layer_decay: float = Field(default=1, gt=0, le=1)
    """Factor of each backbone block's learning rate, relative to the next block. 1 disables it."""
    schedule: Component = "one_cycle"
    """Learning-rate scheduler: `one_cycle`, the papers' `step` and `plateau`, or a `_target_`."""
    schedule_interval: Literal["step", "epoch"] = "step"
    """Advance the scheduler after each optimiser `step` or after each `epoch`."""
    plateau_threshold: NonNegativeFloat = 0
    """Minimum decrease in validation loss that `plateau` counts as an improvement."""
    scored_epoch: Literal["best", "last"] = "best"
    """Epoch whose weights are kept if there is a validation split: `best` by loss, or `last`."""


class Recipe(Scaling, Batching, Optimisation):
    """Training hyperparameters and test-time augmentation."""

    name: str = "modern"
    """Name of the recipe, set by `recipe=modern` or `recipe=paper`."""
    label_smoothing: float = Field(default=0.1, ge=0, lt=1)
    """Label smoothing of the default recognition loss."""
    init: Literal["default", "gaussian", "glorot"] = "default"
    """Weight initialisation: each layer's `default`, or the papers' `gaussian` and `glorot`."""
    norm_momentum: float | None = Field(default=None, gt=0, le=1)
    """Momentum of the batch-norm running statistics. Defaults to torch's 0.1; Keras uses 0.01."""
    turn: float = Field(default=0, ge=0, le=45)
    """Test-time augmentation: also average class logits over rotations by ± this many degrees."""
    shift_turned: bool = False
    """Also translate each rotated test-time view by a different offset of up to 4 pixels."""
    match_depression: bool = True
    """Rescale chips from other depression angles in range, to match the training geometry."""


class SelfTrainingSettings(Section):
    """Pseudo-labelling of the chips in `data.unlabelled` by label propagation."""

    rounds: PositiveInt = 10
    """Number of label propagation rounds. At most one follows each epoch except the last."""
    neighbours: int = Field(default=6, ge=1, le=64)
    """Number of nearest neighbours per chip in the graph."""
    pixels: Proportion = Field(default=0.75, ge=0, le=1)
    """Weight of pixel descriptors in the similarity. Network embeddings get the remainder."""
    share: Proportion = Field(default=0.95, gt=0, le=1)
    """Maximum fraction of each class's unlabelled chips with pseudo-labels in the final round."""


class Loss(Section):
    """The loss weight of each task. Add a custom task with `+loss.NAME=WEIGHT`."""

    model_config = ConfigDict(extra="allow")
    if not TYPE_CHECKING:  # A type checker would treat the annotation as a required field.
        __pydantic_extra__: dict[str, NonNegativeFloat]

    recognition: NonNegativeFloat = 1
    """Weight of the recognition loss. With 0, the classifier is built but not trained."""
    segmentation: NonNegativeFloat = 3
    """Weight of the segmentation loss. With 0, no decoder is built."""
    azimuth: NonNegativeFloat = 0
    """Weight of the azimuth loss. With 0, no azimuth head is built."""

    @property
    def weights(self) -> dict[str, float]:
        """The weight of each task that has a head, by task name."""
        return {
            name: weight
            for name, weight in self.model_dump().items()
            if weight or name == "recognition"
        }

    @model_validator(mode="after")
    def _check_nonzero_weight(self) -> Self:
        if not any(self.weights.values()):
            raise ValueError("all weights are 0; set at least one loss.NAME above 0")
        return self


class TaskSettings(Section):
    """Settings of one task. Additional keys are passed to the task's constructor."""

    model_config = ConfigDict(extra="allow")

    loss: Component = None
    """Loss that replaces the task's default: `cross_entropy`, `dice`, `focal`, or a `_target_`."""


class Transfer(Section):
    """The source of the initial weights."""

    name: Literal["none", "imagenet", "sar", "hybrid", "run", "finetune"] = "none"
    """Transfer method, set by `transfer=NAME`."""
    source: str | None = None
    """Run directory or checkpoint for `run` and `finetune`, or weights file for `imagenet`."""
    freeze: bool = False
    """Freeze the transferred weights, or the backbone of `model.pretrained` or `model.weights`."""
    lr_factor: PositiveFloat = 0.1
    """For `finetune` of the whole network, the factor of `recipe.lr`."""
    min_class_size: PositiveInt = 10
    """`finetune` trains only the output layer if a class of the source has fewer training chips."""
    epochs: PositiveInt = 8
    """Number of pre-training epochs for `sar` and `hybrid`."""
    optical: str | None = None
    """For `hybrid`, a directory of optical images with one subdirectory per class."""

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        if self.name in ("run", "finetune") and not self.source:
            raise ValueError(f"transfer={self.name} needs transfer.source=RUN")
        if self.name == "hybrid" and not self.optical:
            raise ValueError(
                "transfer=hybrid needs transfer.optical=DIR, with one subdirectory per class"
            )
        if self.source and self.name not in ("run", "finetune", "imagenet"):
            raise ValueError("transfer.source needs transfer=run, finetune or imagenet")
        return self


class Trainer(Section):
    """Arguments of Lightning's Trainer. Add others with `+trainer.NAME=VALUE`."""

    model_config = ConfigDict(extra="allow")

    max_epochs: PositiveInt = 20
    """Number of epochs, which is also the length of the learning-rate cycle."""
    max_steps: Literal[-1] | PositiveInt = -1
    """Maximum number of optimiser steps, or -1 for no limit."""
    accelerator: str = "auto"
    """Device type: `cpu`, `cuda`, `mps`, or `auto` for CUDA if it is available."""
    devices: int | list[int] | str = 1
    """Devices to train on. With more than one, DDP divides each batch among them."""
    precision: int | str = "auto"
    """`32`, `16-mixed`, `bf16-mixed`, or `auto` for `bf16-mixed` if the hardware supports it."""
    enable_progress_bar: bool = True
    """Show a progress bar in a terminal, and otherwise log one line per epoch."""
    benchmark: bool | None = False
    """Let cuDNN select kernels by timing them, at the cost of reproducibility."""
    gradient_clip_val: NonNegativeFloat | None = None
    """Maximum gradient norm."""
    accumulate_grad_batches: PositiveInt = 1
    """Number of batches per optimiser step."""

    @property
    def has_one_device(self) -> bool:
        """True if training uses one device, and therefore one process."""
        if isinstance(self.devices, list):
            return len(self.devices) == 1
        return str(self.devices) == "1"

    @field_validator("precision")
    @classmethod
    def _check_precision(cls, precision: int | str) -> int | str:
        if str(precision) not in _PRECISIONS:
            raise ValueError("choose auto, 32, bf16-mixed or 16-mixed; weights are always float32")
        return precision


class Settings(Section):
    """All the settings of a run."""

    name: str = "run"
    """Name of the run in reports. Defaults to the name of the experiment."""
    seed: Seed = 0
    """Random seed for the weights, the batches and, unless `data.seed` is set, the splits."""
    protocol: str = "soc"
    """A built-in protocol, `folders` for the data's predefined split, or a YAML file's path."""
    baseline: Literal["svm", "adaboost", "otsu", "canny"] | None = None
    """Classical method to run instead of a network: `svm`, `adaboost`, `otsu` or `canny`."""
    compile: Literal["default", "reduce-overhead", "max-autotune"] | None = None
    """`torch.compile` mode for training."""
    cuda_graphs: bool | Literal["auto"] = "auto"
    """On a GPU, replay each step as a CUDA graph. `auto` does so unless the run has a custom
    component."""
    swap_clutter: bool = False
    """Also score the test chips with their clutter replaced by that of another class."""
    model: dict[str, Any] = {}
    """The backbone's `name` and constructor arguments, set by `model=NAME`."""
    weighting: Component = {"name": "fixed"}
    """Multi-task loss weighting: `fixed`, `uncertainty`, `dwa`, `pcgrad`, or a `_target_`."""
    method: Component = {"name": "auto"}
    """Training method: `supervised`, `self_training`, `fixmatch`, `dann`, an example's name, or a
    `_target_`. `auto` is `self_training` with `data.unlabelled`, and otherwise `supervised`."""
    data: Data = Data()
    loss: Loss = Loss()
    tasks: dict[str, TaskSettings] = dict.fromkeys(Loss.model_fields, TaskSettings())
    recipe: Recipe = Recipe()
    augment: Augment = Augment()
    self_training: SelfTrainingSettings = SelfTrainingSettings()
    transfer: Transfer = Transfer()
    trainer: Trainer = Trainer()

    def as_plain_data(self) -> dict[str, Any]:
        """Return the settings as a run directory stores them, with Python objects serialised."""
        return dict(convert_to_plain_data(self))

    @field_validator("weighting", "method")
    @classmethod
    def _drop_name_if_target_is_set(cls, component: Component) -> Component:
        if isinstance(component, dict) and "_target_" in component:
            return {key: value for key, value in component.items() if key != "name"}
        return component

    @model_validator(mode="after")
    def _check_plateau_schedule(self) -> Self:
        if self.recipe.schedule == "plateau" and not self.data.val_fraction:
            raise ValueError(
                "recipe.schedule=plateau monitors the validation loss; set data.val_fraction "
                "above 0"
            )
        return self

    @model_validator(mode="after")
    def _check_unlabelled_pool(self) -> Self:
        data = self.data
        has_rest = data.per_class or data.fraction < 1 or self.protocol == "sample"
        if data.unlabelled == UNLABELLED_REST and not has_rest:
            raise ValueError(
                "data.unlabelled=rest needs data.per_class or data.fraction, or protocol=sample"
            )
        if data.unlabelled and (self.baseline or not self.loss.recognition):
            raise ValueError("data.unlabelled needs a network with loss.recognition above 0")
        return self

    @model_validator(mode="after")
    def _check_freezing(self) -> Self:
        has_model_weights = self.model.get("pretrained") or self.model.get("weights")
        if self.transfer.freeze and self.transfer.name == "none" and not has_model_weights:
            raise ValueError(
                "transfer.freeze needs a transfer other than transfer=none, or model.pretrained or "
                "model.weights"
            )
        return self

    @model_validator(mode="after")
    def _check_clutter(self) -> Self:
        if self.data.clutter and (self.baseline or self.data.channels != "magnitude"):
            raise ValueError("data.clutter needs a network, and data.channels=magnitude")
        if not self.data.clutter and "presence" in self.loss.weights:
            raise ValueError("loss.presence needs data.clutter")
        return self

    @model_validator(mode="after")
    def _check_gradient_accumulation(self) -> Self:
        if self.compile not in (None, "default") and self.trainer.accumulate_grad_batches > 1:
            raise ValueError(
                f"compile={self.compile} uses CUDA graphs, which overwrite the gradients that "
                "trainer.accumulate_grad_batches accumulates; use compile=default or a larger batch"
            )
        return self

    @model_validator(mode="after")
    def _check_task_weights(self) -> Self:
        for name, task in self.tasks.items():
            if name not in self.loss.model_dump() and task != TaskSettings():
                raise ValueError(f"tasks.{name} has no weight; add +loss.{name}=1")
        return self


def validate_section[SectionT: Section](section_class: type[SectionT], content: object) -> SectionT:
    """Return `content` as a `section_class`, or raise a UserError that lists the invalid fields."""
    try:
        return section_class.model_validate(content)
    except ValidationError as error:
        raise UserError(f"These settings are not valid:{format_validation_error(error)}") from error


def validate_settings(content: object) -> Settings:
    """Return `content` as `Settings`, or raise a UserError that lists the invalid fields."""
    return validate_section(Settings, content)


def validate_data_settings(content: object) -> Data:
    """Return `content` as `Data`, or raise a UserError that lists the invalid fields."""
    return validate_section(Data, content)


def merge_settings(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of the nested settings `base`, recursively updated with `changes`."""
    merged = base.copy()
    for key, value in changes.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            merged[key] = merge_settings(base[key], value)
        else:
            merged[key] = value
    return merged


def flatten_settings(content: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested settings by dotted name, omitting those that cannot affect the results."""
    flattened: dict[str, Any] = {}
    for key, value in content.items():
        name = f"{prefix}{key}"
        if name in _RESULT_INDEPENDENT_SETTINGS:
            continue
        if isinstance(value, dict):
            flattened |= flatten_settings(value, f"{name}.")
        else:
            flattened[name] = value
    return flattened
