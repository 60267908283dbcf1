"""Enrollment of rendered orbit videos of sculptures, and recognition of clips of them."""

import io
import json
import os
import shutil
import subprocess
import sys
import tracemalloc

import cv2
import numpy as np
import pytest
from conftest import DATA_DIRECTORY, FEW_VIEWS_SETTINGS, needs_data
from PIL import Image

import viewgraph
from viewgraph.cli.main import main
from viewgraph.evaluation.clips import read_clip_labels
from viewgraph.examples.sculpture import Sculpture, compute_camera_pose, render_sculpture
from viewgraph.examples.videos import SCULPTURE_SEEDS, UNENROLLED_SEED, render_orbit_frames, write_video
from viewgraph.instances.methods import METHODS
from viewgraph.instances.reconstruction import PointCloud
from viewgraph.jobs import enroll as enroll_job
from viewgraph.spark.runner import TaskRunner
from viewgraph.storage.ownership import GALLERY_MODELS_LAYOUT, remove_own_files

HTML_INJECTION_NAME = "<img src=x onerror=alert(1)> #1?"
FIRST, SECOND, THIRD = map(Sculpture.from_seed, SCULPTURE_SEEDS.values())
ADDED_SCULPTURE = Sculpture.from_seed(9)


def write_photo(path, sculpture, azimuth, swap_red_and_blue=False):
    path.parent.mkdir(exist_ok=True)
    image = render_sculpture(sculpture, *compute_camera_pose(azimuth, 12, 4.6))
    cv2.imwrite(path, image if swap_red_and_blue else image[..., ::-1])  # OpenCV expects BGR
    return path


def write_orbit_video(path, sculpture, azimuths):
    write_video(path, render_orbit_frames(sculpture, azimuths, 12, 4.6))


def read_ply_positions(path):
    import pycolmap  # slow to import

    reconstruction = pycolmap.Reconstruction()
    reconstruction.import_PLY(str(path))
    return np.array([point.xyz for point in reconstruction.points3D.values()])


def list_objects_in_view(stream, image):
    """Feed a third of a second of `image` to `stream`, and return the names of the objects then in view."""
    for _ in range(10):
        sightings = stream.feed(image.copy())
    return [sighting.object for sighting in sightings]


def raise_keyboard_interrupt(*_):
    raise KeyboardInterrupt


@pytest.fixture(scope="module")
def recognizer(gallery):
    return viewgraph.Recognizer(gallery.path)


@pytest.fixture(scope="module")
def updated_gallery(spark, gallery, tmp_path_factory):
    """A copy of `gallery` without `second`, and with two new objects of two photos each that differ only in color."""
    gallery_path = shutil.copytree(gallery.path, tmp_path_factory.mktemp("updated") / "gallery")
    objects_directory = gallery_path.parent / "objects"  # without the videos of `first` and `third`
    objects_directory.mkdir()
    for azimuth in (0, 120):
        file_name = f"{azimuth}.jpg"
        write_photo(objects_directory / HTML_INJECTION_NAME / file_name, ADDED_SCULPTURE, azimuth)
        write_photo(objects_directory / "repainted" / file_name, ADDED_SCULPTURE, azimuth, swap_red_and_blue=True)
    (objects_directory / "repainted" / "broken.mp4").touch()
    (gallery_path / "clouds" / "my mesh.ply").write_text("saved here by a user")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(enroll_job, "find_confusable_objects", raise_keyboard_interrupt)
        viewgraph.enroll(objects_directory, gallery_path, FEW_VIEWS_SETTINGS, remove="second")
    assert viewgraph.Gallery(gallery_path).names == gallery.names
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(TaskRunner, "map_items")  # the interrupted run finished every object, so no task may run
        return viewgraph.enroll(objects_directory, gallery_path, FEW_VIEWS_SETTINGS, remove="second")


def test_point_cloud_registers_all_views_and_excludes_background(gallery):
    summaries = [(record["placed"], record["doubts"], record["confused_with"]) for record in gallery.objects]
    assert summaries == [(24, [], [])] * 3
    positions = read_ply_positions(gallery.path / "clouds" / "first.ply")
    camera_positions = gallery.load_object_arrays(PointCloud, 0).camera_positions
    orbit_radius = np.linalg.norm(camera_positions[:, [0, 2]], axis=1).mean()
    assert len(positions) > 500
    assert np.quantile(np.linalg.norm(positions[:, [0, 2]], axis=1), 0.99) < 0.35 * orbit_radius


def test_auto_recognizes_enrolled_objects_and_rejects_background_only_clip(recognizer, videos):
    for file_name, label in read_clip_labels(videos / "labels.csv", recognizer.object_names).items():
        assert recognizer.recognize(videos / "clips" / file_name).object == label.object


def test_clip_of_several_objects_gives_sighting_times(recognizer, videos):
    sightings = recognizer.recognize(videos / "clips" / "tour.mp4").sightings
    assert [sighting.object for sighting in sightings] == ["third", "first"]
    times = [time for sighting in sightings for time in (sighting.start, sighting.end)]
    assert times == pytest.approx([0, 1, 2, 3], abs=0.35)


def test_stream_reports_objects_in_view_in_constant_memory(recognizer):
    camera_pose = compute_camera_pose(70, 5, 4)
    object_image = cv2.resize(render_sculpture(SECOND, *camera_pose), (240, 192))
    background_image = cv2.resize(render_sculpture(None, *camera_pose), (240, 192))
    stream = recognizer.stream()
    allocated_bytes = []
    tracemalloc.start()
    for _ in range(6):
        assert list_objects_in_view(stream, object_image) == ["second"]
        assert list_objects_in_view(stream, background_image) == []
        allocated_bytes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert allocated_bytes[-1] - allocated_bytes[1] < object_image.nbytes
    assert stream.finish().object == "second"


def test_stream_rejects_invalid_frame_or_time(recognizer):
    image = np.zeros((192, 240, 3), np.uint8)
    stream = recognizer.stream()
    stream.feed(image, 4)
    for arguments, expected_message in [
        ([image[..., 0]], r"uint8 with shape \(192, 240\)"),
        ([image / 255], "float64"),
        ([Image.fromarray(image)], "Image"),
        ([image[:10]], "under 64 pixels"),
        ([image, 0.5], "is 0.5 after a frame at 4"),
        ([image, np.nan], "finite"),
    ]:
        with pytest.raises(viewgraph.UserError, match=expected_message):
            stream.feed(*arguments)


@pytest.mark.parametrize("method", ["hybrid", "3d-3d"])
def test_3d_method_estimates_camera_position(gallery, videos, method):
    (sighting,) = viewgraph.Recognizer(gallery, method).recognize(videos / "clips" / "normal.mp4").sightings
    x, y, z = sighting.pose.position
    assert sighting.object == "first"
    assert np.degrees(np.arctan2(x, -z)) == pytest.approx(50 + 25 * sighting.pose.time, abs=15)
    assert np.degrees(np.arctan2(-y, np.hypot(x, z))) == pytest.approx(12, abs=12)


def test_recognize_command_avoids_pyspark_and_continues_after_unreadable_clip(gallery, tmp_path):
    (tmp_path / "empty.mov").touch()
    write_photo(tmp_path / "photo.PNG", THIRD, 33)
    code = "import sys; from viewgraph.cli.main import main; main(sys.argv[1:]); assert 'pyspark' not in sys.modules"
    command = [sys.executable, "-c", code, "recognize", gallery.path, tmp_path, "--json"]
    output = subprocess.run(command, capture_output=True, check=True).stdout
    empty_result, photo_result = map(json.loads, output.splitlines())
    assert empty_result["error"] == "the file is empty"
    assert empty_result["object"] is empty_result["best"] is None
    assert photo_result["object"] == photo_result["best"] == "third"
    assert list(photo_result) == ["clip", "object", "best", "score", "runners_up", "sightings", "error"]


def test_spark_results_equal_in_process_results(spark, gallery, recognizer, videos):
    clips = [str(videos / "clips" / file_name) for file_name in ("near.mp4", "stranger.mp4")]
    expected = [recognizer.recognize(clip) for clip in clips]
    assert viewgraph.recognize(gallery, clips, spark=spark) == expected
    clip_table = spark.createDataFrame([(clip,) for clip in [*clips, None]], "clip string")
    *rows, null_path_row = viewgraph.recognize_table(gallery, clip_table).collect()
    assert [row.asDict(recursive=True) for row in rows] == [result.as_dict() for result in expected]
    assert null_path_row.error


def test_compare_methods_runs_every_method(spark, gallery, videos, tmp_path):
    labels_path = tmp_path / "labels.csv"
    labels_path.write_text("My clips\n\nFile;Object;Nuisance\nnormal.mp4;FIRST;a\ncut.mp4;;b\nunenrolled.mp4;;b\n")
    write_orbit_video(tmp_path / "unenrolled.mp4", Sculpture.from_seed(UNENROLLED_SEED), np.arange(50, 58, 2))
    write_orbit_video(tmp_path / "normal.mp4", FIRST, np.arange(50, 70, 2))
    (tmp_path / "cut.mp4").write_bytes((videos / "clips" / "stranger.mp4").read_bytes()[:5000])

    comparison = viewgraph.compare_methods(gallery, tmp_path, labels_path, report=tmp_path / "comparison.html")

    assert list(comparison["methods"]) == list(METHODS)
    assert len(METHODS) == 20
    assert len(comparison["unreadable"]) == 1
    for method in ("sift-ransac", "local-nbnn", "tm", "tm-kpa", "2d-3d", "3d-3d", "hybrid", "auto"):
        assert comparison["methods"][method]["top_by_nuisance"] == {"a": 1}
    assert comparison["unknown"] == 2
    assert comparison["methods"]["auto"]["rejected"] == 1  # an unreadable clip is not a rejection
    gallery_counts = comparison["gallery"]
    assert gallery_counts["trajectories"] <= gallery_counts["descriptors"] / 5
    assert gallery_counts["averaged_3d_points"] <= gallery_counts["descriptors"] / 5
    clip_counts = comparison["clips"]
    assert 0 < clip_counts["trajectories"] < clip_counts["descriptors"] / 3
    assert json.loads(json.dumps(comparison)) == comparison
    assert "data:image/png" in (tmp_path / "comparison.html").read_text()

    # The directory now has every method's files, all of which the layout must list.
    models_copy = shutil.copytree(gallery.models_directory, tmp_path / "models")
    remove_own_files(models_copy, GALLERY_MODELS_LAYOUT)
    assert not models_copy.exists()


def test_enroll_adds_and_removes_objects_without_rewriting_others(gallery, updated_gallery, videos):
    assert updated_gallery.names == [HTML_INJECTION_NAME, "first", "repainted", "third"]
    expected_changes = {"added": [HTML_INJECTION_NAME, "repainted"], "changed": [], "removed": ["second"]}
    assert updated_gallery.changes == expected_changes
    for file_name in ("facts.json", "cloud.safetensors"):
        path = f"objects/{gallery.objects[0]['key']}/{file_name}"
        assert (updated_gallery.path / path).stat().st_mtime_ns == (gallery.path / path).stat().st_mtime_ns
    assert viewgraph.Recognizer(updated_gallery.path).recognize(videos / "clips" / "from-above.mp4").object is None
    assert sorted(os.listdir(updated_gallery.path / "clouds")) == ["first.ply", "my mesh.ply", "third.ply"]


def test_enroll_reports_low_coverage_damaged_files_and_confusable_objects(updated_gallery):
    original, _, repainted, _ = updated_gallery.objects
    assert not original["points"]
    assert "thin coverage" in original["doubts"][0]
    assert "broken.mp4" in repainted["doubts"][-1]
    assert original["confused_with"] == ["repainted"]
    assert repainted["confused_with"] == [HTML_INJECTION_NAME]


def test_auto_distinguishes_objects_without_point_clouds_by_color(updated_gallery, tmp_path):
    write_photo(tmp_path / "a.jpg", ADDED_SCULPTURE, 10)
    write_photo(tmp_path / "b.jpg", ADDED_SCULPTURE, 110, swap_red_and_blue=True)
    original_result, repainted_result = viewgraph.recognize(updated_gallery, tmp_path)
    assert [sighting.object for sighting in original_result.sightings] == [HTML_INJECTION_NAME]
    assert [sighting.object for sighting in repainted_result.sightings] == ["repainted"]


def test_reports_render_point_clouds_and_escape_object_names(updated_gallery, videos, browser, tmp_path):
    clips = [updated_gallery.path.parent / "objects" / HTML_INJECTION_NAME / "0.jpg", videos / "clips" / "near.mp4"]
    viewgraph.recognize(updated_gallery, clips, report=tmp_path / "clips.html")
    for report_path in (updated_gallery.path / "report.html", tmp_path / "clips.html"):
        page = browser.new_page()
        page.goto(report_path.as_uri())
        assert page.locator("h2").first.inner_text() == HTML_INJECTION_NAME
        assert not page.locator("img[src=x]").count()
        canvas = page.locator("canvas").first
        canvas.hover()
        initial_data_url = canvas.evaluate("canvas => canvas.toDataURL()")
        assert len(initial_data_url) > 10_000
        page.mouse.down()
        page.mouse.move(300, 300, steps=3)
        assert canvas.evaluate("canvas => canvas.toDataURL()") != initial_data_url


def test_enroll_reports_unreadable_or_truncated_object_and_keeps_previous_outputs(updated_gallery, tmp_path, capsys):
    gallery_path = shutil.copytree(updated_gallery.path, tmp_path / "gallery")
    objects_directory = tmp_path / "objects"
    truncated_path = objects_directory / "first.mkv"
    write_orbit_video(truncated_path, FIRST, np.arange(0, 4, 0.1))
    os.truncate(truncated_path, truncated_path.stat().st_size // 3)
    for file_name in ("third.mp4", "new.mp4", "notes.txt"):
        (objects_directory / file_name).write_text("not a video")
    assert main(["enroll", str(objects_directory), f"--out={gallery_path}", "--set=gallery.views=24"]) == 0
    output = capsys.readouterr().out
    for expected_text in ("new: NOT ENROLLED", "third: left as it was", "first: left as it was", "1 .txt"):
        assert expected_text in output
    assert viewgraph.Gallery(gallery_path).objects == updated_gallery.objects


def test_prune_removes_objects_without_files(updated_gallery, tmp_path, capsys):
    gallery_path = shutil.copytree(updated_gallery.path, tmp_path / "gallery")
    (gallery_path / "clouds" / "third.ply").write_text("edited by a user")
    options = [f"--out={gallery_path}", "--set=gallery.views=24", "--set=keep_versions=2", "--prune"]
    assert main(["enroll", str(updated_gallery.path.parent / "objects"), *options]) == 0
    assert "Removed: first, third." in capsys.readouterr().out
    assert viewgraph.Gallery(gallery_path).names == [HTML_INJECTION_NAME, "repainted"]
    assert sorted(os.listdir(gallery_path / "clouds")) == ["my mesh.ply", "third.ply"]
    assert len(os.listdir(gallery_path / "objects")) == 4  # neither of the two kept versions has `second`


def test_recognizer_accepts_bytes_streams_images_and_arrays(recognizer, videos, tmp_path):
    path = write_photo(tmp_path / "photo.png", THIRD, 33)
    content = path.read_bytes()
    image = Image.open(path)
    clips = [content, io.BytesIO(content), image, np.asarray(image), (videos / "clips" / "near.mp4").read_bytes()]
    assert [recognizer.recognize(clip).object for clip in clips] == ["third"] * 5
    with pytest.raises(viewgraph.UserError, match=r"float64 with shape \(3, 4\)"):
        recognizer.recognize(np.zeros((3, 4)))


def test_invalid_arguments_give_specific_errors_and_modify_nothing(gallery, videos, tmp_path, capsys):
    clip = write_photo(tmp_path / "other.jpg", FIRST, 0)
    (tmp_path / "labels.csv").write_text("file,object\nother.jpg,frist\n")
    for arguments, expected_message in [
        (["enroll", tmp_path, "--out", gallery.path, "--prune"], "lacks 3 of the gallery's 3"),
        (["enroll", tmp_path, "--out", gallery.path, "--remove", "frist"], "nearest is 'first'"),
        (["enroll", gallery.path / "objects", "--out", gallery.path], "is inside the output"),
        (["enroll", tmp_path, "--out", videos], "left alone"),
        (["enroll", clip, "--out", tmp_path / "gallery"], "is a file"),
        (["recognize", tmp_path, clip], "not a viewgraph gallery"),
        (["recognize", gallery.path, tmp_path / "missing.mp4"], "does not exist"),
        (["recognize", gallery.path, clip, "--method", "hybird"], "nearest known one is 'hybrid'"),
        (["recognize", gallery.path, clip, "--report", clip], "left alone"),
        (["compare-methods", gallery.path, tmp_path, "--labels", tmp_path / "labels.csv"], "nearest is 'first'"),
        (["export", gallery.path, "images"], "is a gallery"),
    ]:
        assert main(list(map(str, arguments))) == 2
        assert expected_message in capsys.readouterr().err
    assert viewgraph.Gallery(gallery.path).names == gallery.names
    assert cv2.imread(clip) is not None


@pytest.mark.integration
@pytest.mark.parametrize("modules", ["pycolmap, faiss, torch", "torch, faiss, pycolmap"])
def test_openmp_libraries_import_in_any_order(modules):
    code = f"""
import {modules}
vectors = torch.ones(99, 99).mm(torch.ones(99, 99)).numpy()
faiss.knn(vectors, vectors, 1)
pycolmap.Reconstruction()
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@needs_data
def test_auto_distinguishes_real_marble_heads(spark, tmp_path):
    photos_directory = DATA_DIRECTORY / "sculptures" / "gallery"
    for name in ("livia", "young-man-head"):
        (tmp_path / "objects" / name).mkdir(parents=True)
        for path in sorted((photos_directory / name).iterdir())[::3]:
            shutil.copy(path, tmp_path / "objects" / name)
    recognizer = viewgraph.Recognizer(viewgraph.enroll(tmp_path / "objects", tmp_path / "gallery"))
    for name, expected in (("livia", "livia"), ("young-man-head", "young-man-head"), ("vespasian", None)):
        query_paths = sorted((photos_directory / name).iterdir())[1:18:3]
        predictions = [recognizer.recognize(path).object for path in query_paths]
        assert predictions.count(expected) >= 4
        assert set(predictions) <= {expected, None}
