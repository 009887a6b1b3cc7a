"""Tests that the documentation agrees with the code."""

import ast
import re
import runpy
import shlex
import sys

import pytest
from helpers import QUICK_OVERRIDES, REPOSITORY, run_cli, run_train_command

import sarmtl
from sarmtl.io.storage import read_csv

DOCS = REPOSITORY / "docs"
# From the highest layer to the lowest. Names in one string belong to the same layer.
LAYERS = ["api train cli config", "commands", "experiment", "report", "evaluation", "methods"]
LAYERS += ["inference", "training", "checkpoints", "ood", "tasks", "models", "transforms"]
LAYERS += ["loading", "datasets", "data", "runs", "io"]


@pytest.mark.parametrize("page", ["settings.md", "api.md"])
def test_reference_pages_are_up_to_date(page):
    generate_page = runpy.run_path(DOCS / "reference.py")["PAGES"][page]
    assert (DOCS / page).read_text("utf-8") == generate_page(), "Run `make docs`."


def list_heading_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8").lower(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_relative_links_and_anchors_resolve():
    for page in REPOSITORY / "README.md", REPOSITORY / "data/README.md", *DOCS.glob("*.md"):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                assert anchor in list_heading_anchors(target)


def test_modules_do_not_import_from_higher_layers():
    depth_by_name = {name: depth for depth, names in enumerate(LAYERS) for name in names.split()}
    source_directory = REPOSITORY / "src" / "sarmtl"
    for path in source_directory.rglob("*.py"):
        if path == source_directory / "__init__.py":
            continue
        importer_name = path.relative_to(source_directory).parts[0].removesuffix(".py")
        importer_depth = depth_by_name.get(importer_name, len(LAYERS))
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if not isinstance(node, ast.ImportFrom):
                continue
            package, _, submodule = node.module.partition(".")
            if package == "sarmtl":
                imported_depth = depth_by_name.get(submodule.split(".")[0], importer_depth)
                assert imported_depth >= importer_depth, path


@pytest.mark.slow
def test_tutorial_runs_with_shortened_training(tmp_path, monkeypatch, capsys):
    short_overrides = *QUICK_OVERRIDES, "trainer.max_epochs=1"
    original_fit = sarmtl.fit

    def fit_one_epoch(**settings):
        return original_fit(*short_overrides, **settings)

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sarmtl, "fit", fit_one_epoch, raising=False)
    tutorial = (DOCS / "tutorial.md").read_text()
    for language, code in re.findall(r"```(\w+)\n(.*?)```", tutorial, re.DOTALL):
        if "class ShadowLoss" in code:
            (tmp_path / "shadow_loss.py").write_text(code)
        elif "class MinimumEntropy" in code:
            (tmp_path / "entropy.py").write_text(code)
        elif language == "python":
            exec(code, {})
        if language == "sh":
            for line in code.splitlines():
                arguments = shlex.split(line)
                if arguments[0] == "sarmtl":
                    run_cli(*arguments[1:])
                else:  # The line starts with `python -m sarmtl.train`.
                    run_train_command(*arguments[3:], *short_overrides)
    del sys.modules["shadow_loss"], sys.modules["entropy"]
    assert "train_entropy_loss" in (tmp_path / "runs/check/results.json").read_text()
    assert [row["seeds"] for row in read_csv(tmp_path / "runs/table.csv")] == ["3", "3"]
    assert "(64, 3) (64, 128)" in capsys.readouterr().out
