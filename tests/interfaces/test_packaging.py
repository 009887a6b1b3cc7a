"""Tests of the package when it is installed outside the repository."""

import os

import pytest
from helpers import QUICK_OVERRIDES, REPOSITORY, run_python


@pytest.mark.packaging
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_trains(tmp_path, source):
    requirement = f"git+{REPOSITORY.as_uri()}"
    if source == "wheel":
        run_python("-m", "pip", "wheel", "--no-deps", "-w", tmp_path, REPOSITORY, check=True)
        (requirement,) = tmp_path.glob("*.whl")
    run_python(
        "-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", requirement, check=True
    )
    options = {
        "cwd": tmp_path,
        "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")},
        "check": True,
    }
    code = "from sarmtl import train; print(train.CONFIG_DIRECTORY)"
    assert run_python("-c", code, **options).stdout.startswith(str(tmp_path))
    run_python("-m", "sarmtl.train", "experiment=soc_mtl", *QUICK_OVERRIDES, **options)
    assert len(list(tmp_path.glob("runs/*/report.html"))) == 1
