"""The wheel, the lock file, the public API, and imports from a zip archive or with missing dependencies."""

import importlib.metadata
import inspect
import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
from conftest import REPOSITORY_ROOT
from packaging.requirements import Requirement

import viewgraph
from benchmarks import gpu
from viewgraph.cli.submit import JOB_NAMES, build_submit_command
from viewgraph.core.settings import Settings, _flatten_keys
from viewgraph.spark import shipping


def list_package_files():
    paths = (
        path
        for path in (REPOSITORY_ROOT / "viewgraph").rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    )
    return {path.relative_to(REPOSITORY_ROOT).as_posix() for path in paths}


@pytest.mark.integration
def test_wheel_contains_every_package_file(tmp_path):
    shutil.copytree(REPOSITORY_ROOT / "viewgraph", tmp_path / "viewgraph")
    shutil.copy(REPOSITORY_ROOT / "setup.py", tmp_path)
    code = "from setuptools.build_meta import build_wheel; build_wheel('.')"

    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, capture_output=True)

    assert list_package_files() <= set(zipfile.ZipFile(*tmp_path.glob("*.whl")).namelist())


def test_public_functions_and_methods_have_inspectable_signatures():
    public_objects = [getattr(viewgraph, name) for name in viewgraph.__all__]
    public_classes = filter(inspect.isclass, public_objects)
    members = [member for public_class in public_classes for member in vars(public_class).values()]
    functions = filter(inspect.isfunction, public_objects + members)

    signatures = {function.__qualname__: inspect.signature(function) for function in functions}

    assert "spark" in signatures["recognize"].parameters
    assert "spark" in signatures["Model.dataframe"].parameters


def test_package_lists_public_names_and_rejects_others():
    assert {"build", "Labeller", "UserError"} <= set(viewgraph.__all__) <= set(dir(viewgraph))
    with pytest.raises(AttributeError, match="'viewgraph' has no attribute 'biuld'"):
        _ = viewgraph.biuld


@pytest.mark.integration
def test_public_names_resolve_when_imported_from_zip_archive(tmp_path, monkeypatch):
    monkeypatch.setattr(shipping, "get_cache_directory", lambda: tmp_path)
    archive_path = shipping.build_code_archive()
    code = "import viewgraph; print(viewgraph.__file__, viewgraph.Busy.__name__, *viewgraph.__all__, sep='\\n')"
    environment = os.environ | {"PYTHONPATH": str(archive_path)}

    stdout = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment, text=True)

    assert stdout.splitlines() == [str(archive_path / "viewgraph" / "__init__.py"), "Busy", *viewgraph.__all__]


def test_java_check_runs_without_dependencies(tmp_path):
    """The Makefile runs it before it installs anything. `-S` hides site-packages."""
    command = [sys.executable, "-S", "-m", "viewgraph.spark.java"]
    environment = os.environ | {"JAVA_HOME": str(tmp_path)}

    process = subprocess.run(command, cwd=REPOSITORY_ROOT, env=environment, capture_output=True, text=True)

    assert process.returncode == 1
    assert process.stderr.startswith("viewgraph runs on Spark")


def test_lock_file_pins_every_dependency_within_its_bounds():
    pins = re.findall(r"^([\w-]+)==(\S+)", (REPOSITORY_ROOT / "requirements.lock").read_text(), re.MULTILINE)
    for requirement in map(Requirement, importlib.metadata.requires("viewgraph")):
        versions = [version for name, version in pins if name == requirement.name]
        assert versions or requirement.name == "daft", requirement  # locking daft would force an older pyarrow
        assert all(version in requirement.specifier for version in versions), requirement


def test_every_job_has_script():
    assert sorted(path.stem.replace("_", "-") for path in (REPOSITORY_ROOT / "jobs").glob("*.py")) == JOB_NAMES


@pytest.mark.integration
def test_job_is_submitted_through_driver_script_without_repository(monkeypatch):
    monkeypatch.setattr("os.environ", dict(os.environ))
    *_, script, job_name, _, _ = build_submit_command(None, ["demo", "--", "--out", "here"])

    stdout = subprocess.check_output([sys.executable, script, job_name, "--help"], text=True)

    assert stdout.startswith("usage: viewgraph demo")


def test_docs_list_every_setting():
    page = (REPOSITORY_ROOT / "docs" / "settings.md").read_text()
    key_cells = re.findall(r"^\| (`.+?`) \|", page, re.MULTILINE)
    documented_keys = {key for cell in key_cells for key in re.findall("`(.+?)`", cell)}
    assert documented_keys == {*_flatten_keys(Settings().model_dump()), "spark.*"}


def test_gpu_benchmark_times_predictor_and_plane_search(azimuth_model, example):
    files = sorted(example.glob("images/vehicle-*.jpg"))[:2]
    rates = gpu.measure_workers(azimuth_model.path, files, seconds=0, worker_count=1)
    assert rates.keys() == {"photos labelled", "warps scored"} and min(rates.values()) > 0
