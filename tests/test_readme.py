"""Run the README's examples verbatim, on fewer images and views, and check the documentation's links."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import REPOSITORY_ROOT

from viewgraph.cli.main import main
from viewgraph.core.angles import subtract_angles
from viewgraph.jobs import demo

README_TEXT = (REPOSITORY_ROOT / "README.md").read_text()
MARKDOWN_FILES = [*sorted(REPOSITORY_ROOT.glob("*.md")), *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]
SMALL_BUILD_FLAGS = ["--set=nodes.count=6", "--set=gallery.views=12"]


def list_heading_anchors(markdown_file):
    headings = re.findall(r"^#+ (.+)", markdown_file.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_readme_examples_run_on_demo_output(spark, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(demo, "IMAGE_COUNT", 30)
    assert main(["demo", *SMALL_BUILD_FLAGS]) == 0
    assert re.search(r"azimuth .* within 30°.*near.mp4: third", capsys.readouterr().out, re.DOTALL)

    demo_directory = tmp_path / "viewgraph-demo"
    shutil.copytree(demo_directory / "model", "model", symlinks=True)  # so that `build` reuses the cached stages
    shutil.copytree(demo_directory / "video" / "gallery", "gallery")
    shutil.copy(demo_directory / "video" / "clips" / "near.mp4", "clip.mov")
    shutil.copy(demo_directory / "images" / "vehicle-0000.jpg", "new.jpg")
    Path("photos").mkdir()
    for name in ("vehicle-0000.jpg", "vehicle-0001.jpg"):
        shutil.copy(demo_directory / "images" / name, "photos")
    input_paths = {"~/photos": demo_directory / "images", "objects": demo_directory / "video" / "objects"}
    commands = re.findall(r"^\.venv/bin/viewgraph (.+)", README_TEXT, re.MULTILINE)
    assert [command.split()[0] for command in commands] == ["label", "build", "export", "enroll", "recognize"]
    for command in commands:
        arguments = [str(input_paths.get(argument, argument)) for argument in shlex.split(command, comments=True)]
        assert main([*arguments, *SMALL_BUILD_FLAGS]) == 0
    assert re.search(
        r"objects\n[^\n]*vehicle-0000.jpg,ok,,car.*source,status.*3 objects.*clip.mov: third",
        capsys.readouterr().out,
        re.DOTALL,
    )

    dataframe_example, labeller_example = re.findall(r"```python\n(.*?)```", README_TEXT, re.DOTALL)
    # The session's JVM has another working directory.
    exec(dataframe_example.replace('"photos"', repr(str(tmp_path / "photos"))), {"spark": spark})
    shown_azimuths = np.sort(np.array(re.findall(r"\| *([\d.]+)\|$", capsys.readouterr().out, re.MULTILINE), float))
    expected_azimuths = np.sort(pd.read_csv(demo_directory / "labels.csv").azimuth[:2])
    assert np.abs(subtract_angles(shown_azimuths, expected_azimuths)).max() < 30

    exec(labeller_example, {})
    azimuth, confidence = map(float, capsys.readouterr().out.split())
    expected_azimuth = pd.read_csv(demo_directory / "labels.csv").azimuth[0]
    assert abs(subtract_angles(azimuth, expected_azimuth)) < 30
    assert confidence > 0.3


@pytest.mark.parametrize("markdown_file", MARKDOWN_FILES, ids=lambda path: path.name)
def test_relative_links_resolve(markdown_file):
    for relative_path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", markdown_file.read_text()):
        target = markdown_file.parent / relative_path if relative_path else markdown_file
        assert target.exists()
        if anchor:
            assert anchor in list_heading_anchors(target)
