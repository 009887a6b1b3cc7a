"""Generate the pages Settings and Python reference from the source."""

import ast
import inspect
import json
import re
import textwrap
from importlib import import_module
from itertools import pairwise
from pathlib import Path

from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

import sarmtl.config  # noqa: F401  It stores the defaults.
from sarmtl.settings import CONFIG_DIRECTORY, Section, Settings, TaskSettings

GENERATED_COMMENT = "<!-- Generated from the source by `make docs`. -->"
PUBLIC_NAMES = {
    "Training and loading": "sarmtl:fit sarmtl:load sarmtl:datamodule sarmtl:score sarmtl.api:Run "
    "sarmtl.allocator:keep_freed_memory sarmtl.errors:UserError",
    "Models and batches": "sarmtl.inference.model:Model sarmtl.inference.pipeline:Pipeline "
    "sarmtl.inference.prediction:Prediction "
    "sarmtl.inference.detection:Detection sarmtl.tasks:View "
    "sarmtl.training.datamodule:ChipDataModule sarmtl.data.split:Split",
    "Backbones": "sarmtl.models:Backbone sarmtl.models:Staged sarmtl.models:Timm",
    "Tasks and losses": "sarmtl.tasks:Task sarmtl.tasks:CrossEntropyLoss sarmtl.tasks:DiceLoss "
    "sarmtl.tasks:FocalLoss",
    "Weightings": "sarmtl.tasks:Weighting sarmtl.tasks:GradientWeighting",
    "Training methods": "sarmtl.methods:Method sarmtl.methods:Stream "
    "sarmtl.methods:TrainingChips "
    "sarmtl.methods:run_on_batches sarmtl.methods:FixMatch sarmtl.methods:Dann",
    "Augmentation": "sarmtl.transforms:Warp",
    "Data sets": "sarmtl.datasets:Dataset sarmtl.datasets:Chip sarmtl.datasets:Folder",
}
# For each class, the methods and attributes that are documented. Any others are internal.
PUBLIC_MEMBERS = {
    "Run": "model",
    "Model": "logits features predict detect run compute_ood_scores",
    "Pipeline": "forward",
    "View": "moved",
    "ChipDataModule": "classes to take_model_labels train_dataloader val_dataloader "
    "test_dataloader",
    "Split": "parts records crops fingerprint identity",
    "Backbone": "recognition_head segmentation_head load_pretrained_weights adapt_weights",
    "Task": "outputs units onnx_name arguments_for head target targets is_ground_truth warp_target "
    "loss undo_view undo_stretch uses_view predict export metrics create_metrics for_scoring",
    "Weighting": "setup factors forward end_epoch",
    "Method": "streams loss_weights setup compute_losses compute_task_losses on_optimizer_step "
    "on_epoch_end compute_pseudo_labels",
    "Warp": "positions resample turn_heading",
    "Dataset": "title cached simulated transposed polarisations pixel_spacing labelled recognises "
    "select_files chips read read_mask find_masks remarks is_simulated copies records",
    "Chip": "path preference",
    "Folder": "files",
}


def _format_settings_table(section: type[Section], prefix: str, defaults: dict) -> list[str]:
    rows = ["| Setting | Default | Meaning |", "|---|---|---|"]
    for name, field in section.model_fields.items():
        if not field.description:
            continue
        is_config_group = name in ("name", "model", "weighting", "method") and not prefix
        default = "" if is_config_group else "`{}`".format(json.dumps(defaults[name]).strip('"'))
        description = " ".join(field.description.split())
        rows.append(f"| `{prefix}{name}` | {default} | {description} |")
    return rows


def generate_settings_page() -> str:
    """Return the Markdown page that lists every setting."""
    with initialize_config_dir(str(CONFIG_DIRECTORY), version_base="1.3"):
        defaults = OmegaConf.to_container(compose("config"))
    lines = [
        "# Settings\n",
        GENERATED_COMMENT,
        "\nThe defaults are those of `experiment=soc_mtl`. `--cfg job` prints the settings.",
        "`resume=RUN` [resumes a run](training.md#stopping-and-resuming), and `objective=` names",
        "the score of a [search](training.md#searching).\n",
        *_format_settings_table(Settings, "", defaults),
    ]
    for name, field in Settings.model_fields.items():
        if field.description:
            continue
        if name == "tasks":
            section, prefix, values = TaskSettings, "tasks.NAME.", defaults[name]["recognition"]
        else:
            section, prefix, values = field.annotation, f"{name}.", defaults[name]
        lines += [f"\n## {name}\n", inspect.getdoc(section), ""]
        lines += _format_settings_table(section, prefix, values)
    return "\n".join(lines) + "\n"


def _convert_to_markdown(docstring: str) -> str:
    headings = "Args|Attributes|Returns|Raises|Yields"
    text = re.sub(rf"^({headings}):$", r"\1:\n", docstring, flags=re.MULTILINE)
    text = re.sub(r"^    (\*{0,2}\w+): ", r"- `\1`: ", text, flags=re.MULTILINE)
    return re.sub(r"^ {4,}", "  ", text, flags=re.MULTILINE)


def _format_signature(name: str, function: object) -> str:
    parameters = [
        parameter.replace(annotation=inspect.Parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name not in ("self", "cls")
    ]
    return f"{name}{inspect.Signature(parameters)}"


def _read_attribute_docstrings(public_class: type) -> dict[str, str]:
    """Return the string that follows each assignment in the body of `public_class`."""
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(public_class))).body
    docstrings = {}
    for statement, following in pairwise(definition.body):
        if isinstance(statement, ast.Assign | ast.AnnAssign) and isinstance(following, ast.Expr):
            target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
            docstrings[target.id] = inspect.cleandoc(following.value.value)
    return docstrings


def _format_member(public_class: type, name: str) -> str:
    if docstring := _read_attribute_docstrings(public_class).get(name):
        return f"**`{name}`**: {_convert_to_markdown(docstring)}"
    member = getattr(public_class, name)
    is_method = inspect.isfunction(member) or inspect.ismethod(member)
    title = _format_signature(name, member) if is_method else name
    return f"**`{title}`**: {_convert_to_markdown(inspect.getdoc(member))}"


def _format_entry(module: str, name: str) -> list[str]:
    """Return the Markdown blocks of one public function or class."""
    value, title = getattr(import_module(module), name), f"{module}.{name}"
    constructor = vars(value).get("__init__")
    if inspect.isfunction(value) or inspect.isfunction(constructor):
        title = _format_signature(title, value)
    blocks = [f"### `{title}`", _convert_to_markdown(inspect.getdoc(value))]
    if inspect.isfunction(constructor) and "Args:" in (constructor.__doc__ or ""):
        docstring = inspect.getdoc(constructor)
        blocks.append(_convert_to_markdown(docstring[docstring.index("Args:") :]))
    members = PUBLIC_MEMBERS.get(name, "").split()
    return blocks + [_format_member(value, member) for member in members]


def generate_api_page() -> str:
    """Return the Markdown page that lists every public name."""
    blocks = [
        "# Python reference",
        GENERATED_COMMENT,
        "[Extending](extending.md) shows these in use. Names that are not listed here may change.",
    ]
    for heading, entries in PUBLIC_NAMES.items():
        blocks.append(f"## {heading}")
        for entry in entries.split():
            blocks += _format_entry(*entry.split(":"))
    return "\n\n".join(blocks) + "\n"


PAGES = {"settings.md": generate_settings_page, "api.md": generate_api_page}

if __name__ == "__main__":
    for file_name, generate_page in PAGES.items():
        Path(__file__).with_name(file_name).write_text(generate_page(), "utf-8")
