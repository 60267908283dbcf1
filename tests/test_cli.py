"""The command line's output, usage errors and imports."""

import csv
import io
import json
import subprocess
import sys

import pytest
from conftest import REPOSITORY_ROOT

from viewgraph import UserError, load_settings
from viewgraph.cli.exit_status import run_with_exit_status
from viewgraph.cli.main import main
from viewgraph.spark.java import require_java
from viewgraph.storage.csv_writing import format_csv_cell

DOCUMENTED_COLUMNS = {
    "images": "source status reason node azimuth confidence duplicate_of box_left",
    "nodes": "node source plane_yaw plane_pitch realism",
    "edges": "src dst affinity turn in_tree",
    "paths": "method path position source turn",
}


@pytest.mark.parametrize("table", DOCUMENTED_COLUMNS)
def test_export_prints_documented_columns(model, table, capsys):
    assert main(["export", str(model.path), table]) == 0

    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert set(DOCUMENTED_COLUMNS[table].split()) <= set(rows[0])
    assert len(rows) == model.table(table).num_rows
    assert {row.get("in_tree", "true") for row in rows} <= {"true", "false"}
    assert {row["reason"] for row in rows if row.get("status") == "ok"} <= {""}


def test_csv_cell_escapes_formula_prefix():
    assert [format_csv_cell(value) for value in ("=1+1", " @x", -3, "a=b")] == ["'=1+1", "' @x", -3, "a=b"]


def test_evaluate_does_not_import_spark(model, example):
    code = "import sys; from viewgraph.cli.main import main; main(sys.argv[1:]); assert 'pyspark' not in sys.modules"
    command = [sys.executable, "-c", code, "evaluate", model.path, "--labels", example / "labels.csv", "--json"]

    scores = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)

    assert scores["labelled"] == 99
    assert {"pairs", "median_step", "longest"} <= set(scores["ordering"]["tree"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("build", "required"),
        ("build nowhere --out m", "does not exist"),
        ("build . --out m", "holds no photos"),
        ("build . --out m --set node.count=3", "nearest known one is 'nodes.count'"),
        ("build . --out m --set nodes.count=many", "valid integer"),
        ("build . --out m --set seed", "KEY=VALUE"),
        ("build . --out m --conf none.toml", "Cannot read"),
        ("export . images", "not a viewgraph model"),
    ],
)
def test_user_error_prints_at_most_two_lines_and_writes_nothing(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    assert main(arguments.split()) == 2

    captured = capsys.readouterr()
    assert message in captured.err
    assert captured.err.count("\n") <= 2
    assert not captured.out
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("argument", ["--help", "build"])
def test_help_and_usage_error_import_no_heavy_package(argument):
    code = (
        "import atexit, sys; atexit.register(lambda: print(*sys.modules)); "
        "from viewgraph.cli.main import main; main(sys.argv[1:])"
    )

    stdout = subprocess.run([sys.executable, "-c", code, argument], capture_output=True, text=True).stdout

    module_names = set(stdout.splitlines()[-1].split())
    assert "argparse" in module_names
    assert not {"numpy", "pydantic", "pyspark", "pyarrow", "tqdm"} & module_names


def test_missing_java_error_names_install_command(tmp_path, monkeypatch):
    monkeypatch.setenv("JAVA_HOME", str(tmp_path))
    with pytest.raises(UserError, match="apt install"):
        require_java()


def test_overrides_take_precedence_over_conf_file():
    overrides = {"planes.turn": "20", "features.precision": "FP32", "spark.ui.enabled": True}

    settings = load_settings(REPOSITORY_ROOT / "conf" / "paper.toml", overrides)

    assert (settings.planes.search, settings.planes.turn, settings.features.precision) == ("exhaustive", 20, "fp32")
    assert settings.spark == {"spark.ui.enabled": "true"}


def test_cleanup_error_after_interrupt_exits_as_interrupt(capsys):
    def fail_during_cleanup():
        try:
            raise KeyboardInterrupt
        finally:
            raise ConnectionRefusedError("the JVM has exited")

    assert run_with_exit_status(fail_during_cleanup) == 130
    assert capsys.readouterr().err.startswith("viewgraph: stopped")
