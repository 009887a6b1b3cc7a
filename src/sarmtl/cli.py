"""The `sarmtl` command. Subcommands import their dependencies lazily, so that `--help` is fast."""

import json
import logging
import re
import signal
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sarmtl import __version__
from sarmtl.allocator import keep_freed_memory, reduce_garbage_collection
from sarmtl.console import escape_unencodable_output
from sarmtl.errors import UserError

if TYPE_CHECKING:
    from sarmtl.inference.adjustment.corrections import UserCorrections
    from sarmtl.report.comparison import ComparisonLayout

_OUTPUT_DIRECTORY_HELP = "new output directory"


def parse_data_settings(args: Namespace) -> dict[str, Any]:
    """Return the `data` settings that the command-line arguments specify."""
    import yaml

    data_overrides: dict[str, Any] = {}
    for key in ("root", "masks"):
        if path := getattr(args, key, None):
            data_overrides[key] = str(path)
    for key in ("intensity_scale", "decibel_range"):
        if getattr(args, key, None) is not None:
            data_overrides[key] = getattr(args, key)
    for assignment in args.data:
        key, _, value_text = assignment.removeprefix("data.").partition("=")
        name, _, nested_name = key.partition(".")
        try:
            value = yaml.safe_load(value_text)
        except yaml.YAMLError as error:
            raise UserError(f"--data {assignment} is not NAME=VALUE: {error}") from error
        if nested_name:
            data_overrides[name] = data_overrides.get(name, {}) | {nested_name: value}
        else:
            data_overrides[name] = value
    return data_overrides


def _parse_stated_corrections(args: Namespace) -> "UserCorrections":
    from sarmtl.inference.adjustment.corrections import UserCorrections
    from sarmtl.settings import validate_section

    values = {name: getattr(args, name) for name in UserCorrections.model_fields}
    return validate_section(UserCorrections, values)


def create_comparison_layout(args: Namespace) -> "ComparisonLayout":
    """Return the comparison layout that the options of `sarmtl report` specify."""
    from sarmtl.report.comparison import ComparisonLayout

    headings = {}
    for assignment in args.heading:
        key, _, heading = assignment.partition("=")
        headings[key] = heading
    return ComparisonLayout(args.names, (), args.against, args.scores, args.across, headings)


def _run_scan(args: Namespace) -> None:
    from sarmtl.commands.scan import scan_data
    from sarmtl.io.manifest import Manifest
    from sarmtl.report.scan_summary import describe_scan, render_contact_sheet

    sheet_manifest = Manifest(args.sheet) if args.sheet else None
    if sheet_manifest:
        sheet_manifest.check_writable()
    result = scan_data(parse_data_settings(args))
    print(json.dumps(result.summary, indent=1) if args.json else describe_scan(result.summary))
    if sheet_manifest:
        sheet_manifest.write_files({args.sheet: render_contact_sheet(result.samples)})
    if errors := result.summary["refused"]:
        raise UserError(f"The scan found {len(errors)} error(s). The first is: {errors[0]}")


def _run_evaluate(args: Namespace) -> None:
    from sarmtl.commands.evaluate import evaluate_run

    evaluate_run(
        args.run,
        parse_data_settings(args),
        args.protocol,
        args.out,
        adjust=not args.no_adjust,
        stated=_parse_stated_corrections(args),
    )


def _run_predict(args: Namespace) -> None:
    from sarmtl.commands.predict import predict_files

    predict_files(
        args.run,
        args.inputs,
        args.out,
        masks=not args.no_masks,
        data_overrides=parse_data_settings(args),
        adjust=not args.no_adjust,
        exact=args.exact,
        stated=_parse_stated_corrections(args),
    )


def _run_detect(args: Namespace) -> None:
    from sarmtl.commands.detect import detect_files

    detect_files(
        args.run, args.inputs, args.out, parse_data_settings(args), args.min_score, args.scale
    )


def _run_audit(args: Namespace) -> None:
    from sarmtl.commands.evaluate import audit_run

    audit_run(args.run, parse_data_settings(args), args.protocol)


def _run_baseline(args: Namespace) -> None:
    from sarmtl.experiment.baseline import load_baseline_split, run_baseline
    from sarmtl.loading.splits import resolve_data_paths
    from sarmtl.runs import directory as run_directory
    from sarmtl.settings import validate_data_settings, validate_settings

    run_directory.check_unused(args.out)
    data = resolve_data_paths(validate_data_settings(parse_data_settings(args)))
    settings = validate_settings(
        {"baseline": args.method, "protocol": args.protocol, "seed": args.seed, "data": data}
    )
    run_baseline(settings, load_baseline_split(settings), args.out)


def _run_report(args: Namespace) -> None:
    from sarmtl.commands.report import write_report

    write_report(args.runs, args.out, layout=create_comparison_layout(args))


def _run_ensemble(args: Namespace) -> None:
    from sarmtl.commands.ensemble import create_ensemble_run

    create_ensemble_run(args.runs, args.out)


def _run_export(args: Namespace) -> None:
    from sarmtl.inference.export import export_onnx

    export_onnx(args.run, args.out)


def _parse_path(text: str) -> Path:
    return Path(text).expanduser()


def _add_run_argument(parser: ArgumentParser) -> None:
    parser.add_argument("run", type=_parse_path, metavar="RUN", help="directory of a finished run")


def _add_output_argument(parser: ArgumentParser, help_text: str = _OUTPUT_DIRECTORY_HELP) -> None:
    parser.add_argument("--out", type=_parse_path, required=True, help=help_text)


def _add_decoding_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--data",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="any data setting, such as bands=0 or class_level=2; may be repeated",
    )
    parser.add_argument(
        "--intensity-scale",
        metavar="NAME",
        help="scale of the pixel values: magnitude, power, square_root, decibels or complex",
    )
    parser.add_argument(
        "--decibel-range",
        metavar="NUMBER",
        help="for decibels stored as grey levels, the range from black to the brightest pixel",
    )


def _add_dataset_arguments(parser: ArgumentParser, default_root: str) -> None:
    parser.add_argument(
        "--root", metavar="DIR", help=f'chip directory, or "simulated" (default: {default_root})'
    )
    parser.add_argument("--masks", metavar="DIR", help="directory of ground-truth masks")
    parser.add_argument(
        "--protocol", metavar="NAME", help='a built-in protocol, "folders", or a YAML file'
    )
    _add_decoding_arguments(parser)


def _add_adjustment_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--no-adjust",
        action="store_true",
        help="do not estimate the scale, orientation, intensity scale or centring of the chips",
    )
    parser.add_argument(
        "--scale",
        metavar="NUMBER",
        help='factor by which the chips were resized, or "estimate" to accept per-chip estimates',
    )
    parser.add_argument(
        "--orientation",
        metavar="NAME",
        help="orientation of the stored chips: unchanged, transposed, anti_transposed, "
        "upside_down, mirrored, rotated_180, rotated_clockwise or rotated_anticlockwise",
    )


def _add_scan_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "root", type=_parse_path, metavar="DIR", help="directory, zip archive or table of chips"
    )
    parser.add_argument(
        "--masks", type=_parse_path, metavar="DIR", help="directory of ground-truth masks"
    )
    parser.add_argument("--json", action="store_true", help="print the full summary as JSON")
    parser.add_argument(
        "--sheet", type=_parse_path, metavar="FILE.png", help="write a contact sheet"
    )
    _add_decoding_arguments(parser)


def _add_evaluate_arguments(parser: ArgumentParser) -> None:
    _add_run_argument(parser)
    _add_output_argument(parser)
    _add_dataset_arguments(parser, "the run's data.root")
    _add_adjustment_arguments(parser)


def _add_predict_arguments(parser: ArgumentParser) -> None:
    _add_run_argument(parser)
    _add_output_argument(parser)
    parser.add_argument("inputs", type=_parse_path, nargs="+", metavar="FILE_OR_DIR")
    parser.add_argument("--no-masks", action="store_true", help="write only predictions.csv")
    parser.add_argument(
        "--exact",
        action="store_true",
        help="use float32 and full test-time augmentation for every chip and mask, and not only "
        "for low-confidence predictions",
    )
    _add_adjustment_arguments(parser)
    _add_decoding_arguments(parser)


def _add_detect_arguments(parser: ArgumentParser) -> None:
    _add_run_argument(parser)
    _add_output_argument(parser)
    parser.add_argument("inputs", type=_parse_path, nargs="+", metavar="FILE_OR_DIR")
    parser.add_argument(
        "--min-score",
        type=float,
        metavar="NUMBER",
        help="minimum score of a reported detection, from 0 to 1 (default: 0.5)",
    )
    parser.add_argument(
        "--scale",
        type=float,
        metavar="NUMBER",
        help="scene pixels per training-chip pixel (default: computed from the pixel spacings)",
    )
    _add_decoding_arguments(parser)


def _add_audit_arguments(parser: ArgumentParser) -> None:
    _add_run_argument(parser)
    _add_dataset_arguments(parser, "the run's data.root")


def _add_baseline_arguments(parser: ArgumentParser) -> None:
    _add_output_argument(parser)
    parser.add_argument("method", choices=["svm", "adaboost", "otsu", "canny"])
    _add_dataset_arguments(parser, "as for training")
    parser.add_argument("--seed", type=int, default=0)
    parser.set_defaults(protocol="soc")


def _add_report_arguments(parser: ArgumentParser) -> None:
    _add_output_argument(
        parser, ".html, .md, .tex or .csv file; the other three formats are written next to it"
    )
    parser.add_argument("runs", type=_parse_path, nargs="+", metavar="RUN_OR_SWEEP")
    parser.add_argument(
        "--names",
        nargs="+",
        default=[],
        metavar="NAME",
        help="one name per directory, or one per row",
    )
    parser.add_argument(
        "--against",
        metavar="ROW",
        help="name or number of the reference row for significance tests of accuracy",
    )
    parser.add_argument(
        "--scores",
        nargs="+",
        default=[],
        metavar="KEY",
        help="metrics to show, such as accuracy macro_f1 flops",
    )
    parser.add_argument("--across", metavar="KEY", help="setting to plot on the horizontal axis")
    parser.add_argument(
        "--heading",
        action="append",
        default=[],
        metavar="KEY=TEXT",
        help="column and axis label, such as 'data.per_class=Labels per class'; may be repeated",
    )


def _add_ensemble_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("runs", type=_parse_path, nargs="+", metavar="RUN_OR_SWEEP")
    _add_output_argument(parser)


def _add_export_arguments(parser: ArgumentParser) -> None:
    _add_run_argument(parser)
    _add_output_argument(parser, "output .onnx file")


def create_parser() -> ArgumentParser:
    """Return the argument parser with all subcommands."""
    parser = ArgumentParser(
        "sarmtl",
        description="Recognition and segmentation of SAR chips.",
        epilog="To train: python -m sarmtl.train experiment=soc_mtl data.root=DIR data.masks=DIR",
    )
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(
        name: str,
        handler: Callable[[Namespace], None],
        add_arguments: Callable[[ArgumentParser], None],
        summary: str,
    ) -> None:
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(handler=handler)
        add_arguments(subparser)

    add_command(
        "scan",
        _run_scan,
        _add_scan_arguments,
        "list the contents of a data directory and the protocols that can run on it",
    )
    add_command(
        "evaluate",
        _run_evaluate,
        _add_evaluate_arguments,
        "score a run on any data set with matching classes",
    )
    add_command(
        "predict",
        _run_predict,
        _add_predict_arguments,
        "classify and segment the chips in files and directories",
    )
    add_command("detect", _run_detect, _add_detect_arguments, "detect targets in whole scenes")
    add_command(
        "audit",
        _run_audit,
        _add_audit_arguments,
        "measure a run's reliance on image regions, its robustness and its uncertainty estimates",
    )
    add_command(
        "baseline", _run_baseline, _add_baseline_arguments, "tune and score a classical method"
    )
    add_command(
        "ensemble", _run_ensemble, _add_ensemble_arguments, "average finished runs into a new run"
    )
    add_command("report", _run_report, _add_report_arguments, "compare runs, with means over seeds")
    add_command(
        "export", _run_export, _add_export_arguments, "export a run's network as one ONNX file"
    )
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the subcommand in `arguments`, which default to those of the process."""
    escape_unencodable_output()
    args = create_parser().parse_args(arguments)
    keep_freed_memory()
    reduce_garbage_collection()
    logger = logging.getLogger("sarmtl")
    logger.setLevel(logging.INFO)
    logger.handlers = [logging.StreamHandler(sys.stdout)]
    try:
        args.handler(args)
    except (UserError, OSError) as error:
        message = f"Error: {error}"
        if "data" in args and re.search(r"\bdata\.\w+=", str(error)):
            message += "\nIn this command, data.NAME=VALUE is written --data NAME=VALUE."
        sys.exit(message)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
