"""The ordering metric, and the reading and matching of label files."""

from unittest.mock import Mock

import pandas as pd
import pytest

from viewgraph import UserError
from viewgraph.evaluation.ordering import compute_ordering_metrics
from viewgraph.images import labels as labels_module
from viewgraph.images.labels import match_labels, read_labels


def parse_labels(text, directory):
    path = directory / "labels.csv"
    path.write_bytes(text.encode())
    return read_labels(path)


def test_ordering_wraps_at_360_and_skips_equal_and_missing_labels():
    true_azimuths = {"a": 350, "b": 10, "c": 10, "d": 0, "f": 100, "g": 70}
    steps = pd.DataFrame({"source": list("abcdefg"), "path": [0] * 5 + [1] * 2, "turn": ["left"] * 5 + ["right"] * 2})
    metrics = compute_ordering_metrics(steps.assign(position=range(7), node=range(7)), true_azimuths, node_count=14)
    assert metrics == {
        "accuracy": pytest.approx(2 / 3),
        "interval": pytest.approx([0.208, 0.939], abs=0.001),
        "pairs": 3,
        "median_step": 20,
        "paths": 2,
        "shortest": 2,
        "median_length": 3.5,
        "longest": 5,
        "node_coverage": 0.5,
    }


@pytest.mark.parametrize(
    "text",
    [
        "file,azimuth\na.jpg,12.5\nb.jpg,225\nc.jpg,\n",
        "\ufeffMy cars\r\n\r\nFile; Azimuth ;note\r\na.jpg;12,5;x\r\n;;\r\nb.jpg;-135°;\r\n",
        "azimuth\tsource\n372.5\ta.jpg\nRear-Right\tb.jpg",
        'sep=,\n"file","azimuth"\n"a.jpg","12,5"\nb.jpg,right back\n',
    ],
)
def test_read_labels_accepts_common_csv_dialects(text, tmp_path):
    assert parse_labels(text, tmp_path) == {"a.jpg": 12.5, "b.jpg": 225}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "header row"),
        ("a.jpg,1\n", "header row"),
        ("file,azimuth\na.jpg,north\n", "line 2: azimuth 'north'"),
        ("file,azimuth\na.jpg,12,5\n", "more cells"),
        ("file,azimuth\na.jpg,1\na.jpg,2\n", "two different"),
    ],
)
def test_read_labels_reports_cause_of_invalid_file(text, message, tmp_path):
    with pytest.raises(UserError, match=message):
        parse_labels(text, tmp_path)


def test_labels_match_sources_by_path_suffix():
    sources = ["/p/x/1.jpg", "/p/y/1.jpg", "/p/2.JPG"]
    assert match_labels({"x\\1.jpg": 5, "2.jpg": 6, "3.jpg": 7}, sources) == {"/p/x/1.jpg": 5, "/p/2.JPG": 6}
    assert match_labels({"'-7": 5, "a\N{NO-BREAK SPACE}b": 6}, ["-7", "a b"]) == {"-7": 5, "a b": 6}
    with pytest.raises(UserError, match="fits both"):
        match_labels({"1.jpg": 5}, sources)


def test_label_does_not_match_same_file_name_in_other_directory():
    with pytest.raises(UserError, match=r"listing-7/02\.jpg has a label but is not among"):
        match_labels({"listing-7/02.jpg": 5}, ["/p/listing-9/02.jpg"], require_all=True)


def test_label_matches_shorter_key_and_uses_case_only_to_break_ties():
    labels = {"./images/a.jpg": 1, "000007.jpg": 2, "B.jpg": 3, "../X/c.jpg": 4}
    sources = ["a.jpg", "000007", "/p/b.jpg", "/p/B.jpg", "/p/x/c.jpg"]
    assert match_labels(labels, sources) == {"a.jpg": 1, "000007": 2, "/p/B.jpg": 3, "/p/x/c.jpg": 4}


def test_label_matching_splits_each_path_constant_number_of_times(monkeypatch):
    split_path = Mock(wraps=labels_module._split_path)
    monkeypatch.setattr(labels_module, "_split_path", split_path)
    labels = {f"listing-{index}/01.jpg": index for index in range(500)}
    assert len(match_labels(labels, [f"/photos/{name}" for name in labels])) == 500
    assert split_path.call_count <= 5 * 500
