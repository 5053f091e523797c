"""The command: its flags, detection and tracking, resuming, and additions to an output directory."""

import csv
import io
import shutil
import stat
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage

from hos_jax import crop
from hos_jax.footage.detection import DetectionJournal, PersonDetector
from hos_jax.footage.frames import Frame, Pixels
from hos_jax.footage.store import CropStore, open_store
from hos_jax.search.items import list_items
from ish_jax.io.errors import InputError
from ish_jax.io.images import DecodedImage
from tests.damage import damage_bytes
from tests.footage.support import (
    assert_crops_show_rectangle,
    draw_frame,
    get_frames,
    read_rows,
    run_crop,
    write_frames,
    write_video,
)


@pytest.fixture
def detector_calls(monkeypatch):
    """Replaces the model by a search for red rectangles. Returns the list of the images that it has been given."""
    calls = []

    def find_rectangles(_self, image, _frame_size):
        calls.append(image)
        regions = ndimage.find_objects(ndimage.label(np.asarray(image)[..., 0] > 200)[0])
        return np.array([(x.start, y.start, x.stop, y.stop, 0.95) for y, x in regions]).reshape(-1, 5)

    monkeypatch.setattr(PersonDetector, "_run_model", find_rectangles)
    return calls


def copy_video(video, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    return shutil.copy(video, target)


def test_people_are_tracked_in_sampled_frames(tmp_path, output, detector_calls):
    frames = list(map(draw_frame, range(20)))
    for pixels in frames:
        pixels[20:60, 70:90] = pixels[0:8, 50:60] = 255  # a second person, and one below --min_height
    rows = run_crop(output, write_video(tmp_path / "a.mp4", frames))
    assert len(detector_calls) == 10
    assert len({row["track"] for row in rows}) == 2
    first_track = [row for row in rows if row["frame_left"] != "70"]
    assert len({row["track"] for row in first_track}) == 1
    assert get_frames(first_track) == list(range(2, 20, 2))
    assert_crops_show_rectangle(output, first_track)


def test_gap_starts_new_track_and_empty_scene_skips_model(tmp_path, output, detector_calls):
    empty_frames = 20 * [np.zeros_like(draw_frame(0))]
    frames = [*6 * [draw_frame(0)], *empty_frames, *6 * [draw_frame(0)], *empty_frames, *4 * [draw_frame(0)]]
    rows = run_crop(output, write_video(tmp_path / "a.mp4", frames))
    assert [(row["track"][-1], row["frame"]) for row in rows] == [("1", "2"), ("1", "4"), ("2", "28"), ("2", "30")]
    assert len(detector_calls) == 3 + 1 + 3 + 1 + 2
    assert len(list(output.rglob("*.png"))) == 4


def test_frame_directory_without_rate_is_tracked_in_every_image(tmp_path, output, detector_calls):
    assert get_frames(run_crop(output, write_frames(tmp_path / "frames", 5))) == [1, 2, 3, 4]


def test_interrupted_run_resumes_without_repeating_detection(tmp_path, output, video, detector_calls, monkeypatch):
    expected_rows = run_crop(tmp_path / "uninterrupted", "--fps=10", video)
    detector_calls.clear()
    find_rectangles = PersonDetector._run_model

    def interrupt_seventh_call(*arguments):
        if len(detector_calls) == 6:
            raise KeyboardInterrupt
        return find_rectangles(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match="resume"):
        patch.setattr(PersonDetector, "_run_model", interrupt_seventh_call)
        run_crop(output, "--fps=10", video)
    with (output / "visible/a/.detections.jsonl").open("ab") as journal:
        journal.write(b"0123abcd [6, [[10.0, 10.0, 26.0, 50.0, 0.95]]")  # a line that a kill cut off
    (output / "visible/a/.000006.png.0123456789abcdef.partial").touch()
    assert run_crop(output, "--fps=10", video) == expected_rows
    assert len(detector_calls) == 10
    assert not list(output.rglob("*.partial"))
    assert_crops_show_rectangle(output, expected_rows)


def test_kill_between_manifest_and_record_duplicates_no_row(output, video, boxes_flag, monkeypatch):
    write_record = CropStore._write_record

    def interrupt_last_write(store, record):
        if record.is_complete:
            raise KeyboardInterrupt
        write_record(store, record)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(CropStore, "_write_record", interrupt_last_write)
        run_crop(output, boxes_flag, video)
    assert get_frames(run_crop(output, boxes_flag, video)) == list(range(10))


def test_videos_with_one_name_get_distinct_tracks(tmp_path, output, video, detector_calls):
    paths = [copy_video(video, tmp_path / name / "a.mp4") for name in ("mon/door", "tue/door", "=gate", "night")]
    rows = run_crop(output, paths[0], paths[1].parent, "--camera=@north", paths[2], "--modality=thermal", paths[3])
    assert sorted({(row["track"], row["modality"], row["video"], row["camera"]) for row in rows}) == [
        ("infrared_a_1", "infrared", "night/a.mp4", "'@north"),
        ("visible_a-2_1", "visible", "tue/door/a.mp4", "tue/door/a.mp4"),
        ("visible_a-3_1", "visible", "./=gate/a.mp4", "'@north"),
        ("visible_a_1", "visible", "door/a.mp4", "door/a.mp4"),
    ]
    items, _ = list_items(output / "manifest.csv", None, tracklets=True)
    assert [len(item.frames) for item in items] == [4, 4, 4, 4]


def test_repeated_or_moved_video_is_not_added_again(tmp_path, output, video, boxes_flag):
    path = copy_video(video, tmp_path / "a.mp4")
    rows = run_crop(output, boxes_flag, path)
    assert run_crop(output, boxes_flag, path) == rows
    assert run_crop(output, boxes_flag, shutil.move(path, tmp_path / "b.mp4")) == rows


def test_new_recording_at_same_path_is_added(tmp_path, output, boxes_flag):
    first_rows = run_crop(output, boxes_flag, write_video(tmp_path / "a.mp4"))
    rows = run_crop(output, boxes_flag, write_video(tmp_path / "a.mp4", 11))
    assert rows[:10] == first_rows
    assert len({row["video"] for row in rows}) == len({row["track"] for row in rows}) == 2


def test_addition_keeps_edits_saved_by_spreadsheet(tmp_path, output, video, boxes_flag):
    edited_rows = [{"identity": "-1", **row} for row in run_crop(output, boxes_flag, video)[3:]]
    with (output / "manifest.csv").open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, list(edited_rows[0]), delimiter=";")
        writer.writeheader()
        writer.writerows({**row, "time": row["time"].replace(".", ",")} for row in edited_rows)
    rows = run_crop(output, boxes_flag, video, "--modality=infrared", boxes_flag, write_video(tmp_path / "b.mp4", 11))
    assert rows[:7] == edited_rows
    assert [(row["identity"], row["modality"]) for row in rows[7:]] == 10 * [("", "infrared")]
    assert_crops_show_rectangle(output, rows)


def test_other_flags_are_rejected_until_directory_is_deleted(output, video, boxes_flag):
    rows = run_crop(output, boxes_flag, video)
    arguments = "--modality=infrared", "--fps=2", boxes_flag, video
    with pytest.raises(InputError, match=r"--modality was visible and is infrared\. To replace.*visible/a"):
        run_crop(output, *arguments)
    assert read_rows(output) == rows
    shutil.rmtree(output / "visible/a")
    assert [row["path"] for row in run_crop(output, *arguments)] == [
        f"infrared/a/infrared_a_7/00000{number}.png" for number in (0, 5)
    ]


def test_deleted_manifest_is_rebuilt_without_detection(output, video, detector_calls):
    rows = run_crop(output, video)
    (output / "manifest.csv").unlink()
    assert run_crop(output, video) == rows
    assert len(detector_calls) == 5


def test_damaged_record_gives_same_manifest_or_input_error(output, video, boxes_flag):
    expected_rows, file = run_crop(output, boxes_flag, video), output / "visible/a/.video.json"
    content, rng = file.read_bytes(), np.random.default_rng(0)
    for _ in range(200):
        file.write_bytes(damage_bytes(content, rng))
        try:
            assert run_crop(output, boxes_flag, video) == expected_rows
        except InputError as error:
            assert str(file) in str(error)
        else:
            assert file.read_bytes() == content
    assert read_rows(output) == expected_rows


def test_damaged_journal_gives_original_detections():
    rng = np.random.default_rng(0)
    expected, stream = rng.integers(100, size=(4, 2, 5)), io.BytesIO()

    def read_detections(stream):
        journal = DetectionJournal(stream)
        return [journal.get_detections(number, boxes.copy) for number, boxes in enumerate(expected)]

    read_detections(stream)
    for _ in range(200):
        np.testing.assert_array_equal(read_detections(io.BytesIO(damage_bytes(stream.getvalue(), rng))), expected)


@pytest.mark.parametrize("version", [1, 2])
def test_stored_format_opens(tmp_path, video, boxes_flag, version):
    stored_directory = Path(__file__).parent / f"stored/format{version}"
    shutil.copytree(stored_directory, tmp_path / "stored")
    output, expected_rows = tmp_path / "stored/crops", read_rows(stored_directory / "crops")
    assert run_crop(output, f"--boxes={tmp_path / 'stored/boxes.txt'}", tmp_path / "stored/a.mp4") == expected_rows
    rows = run_crop(output, boxes_flag, video)
    assert rows[:2] == expected_rows
    assert len(rows) == 12
    assert_crops_show_rectangle(output, rows)


def test_other_manifest_is_not_overwritten(output, video, boxes_flag):
    output.mkdir()
    (output / "manifest.csv").write_text("path,identity\na.png,1\n")
    with pytest.raises(InputError, match="no header row with the columns"):
        run_crop(output, boxes_flag, video)
    assert (output / "manifest.csv").read_text() == "path,identity\na.png,1\n"


def test_second_process_is_rejected(output, video, boxes_flag):
    with open_store(output), pytest.raises(InputError, match="Another process"):
        run_crop(output, boxes_flag, video)


def test_output_is_private_and_manifest_has_no_absolute_path(output, video, boxes_flag):
    output.mkdir(0o755)
    rows = run_crop(output, boxes_flag, video)
    for path in "manifest.csv", "visible/a", rows[0]["path"]:
        assert not (output / path).stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)
    assert str(video.parents[1]) not in (output / "manifest.csv").read_text()


def test_unreadable_video_does_not_stop_others(tmp_path, output, video, detector_calls):
    (tmp_path / "empty.mp4").touch()
    with pytest.raises(InputError, match=r"empty\.mp4"):
        run_crop(output, tmp_path / "empty.mp4", video)
    assert len(read_rows(output)) == 4


def test_flags_may_follow_only_video(output, video, boxes_flag):
    crop.main([str(video), "--out", str(output), "--modality", "infrared", boxes_flag, "--camera", "gate"])
    assert {(row["modality"], row["camera"]) for row in read_rows(output)} == {("infrared", "gate")}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--out=x a.mp4", "--modality and a VIDEO"),
        ("--out=x a.mp4 --modality=visible b.mp4 --modality=infrared", "put each --modality before its videos"),
        ("--out=x --modality=visible a.mp4 --boxes=a.txt b.mp4 --boxes=b.txt", "put each --boxes before"),
        ("--out=x --modality=visible --fps=0 a.mp4", "expected a positive number"),
        ("--out=x --modality=visible a.mp4 --min_score=80", "between 0 and 1"),
    ],
)
def test_invalid_flags_are_rejected(arguments, message, capsys):
    with pytest.raises(SystemExit):
        crop.main(arguments.split())
    assert message in capsys.readouterr().err


def test_invalid_inputs_are_rejected_before_writing(tmp_path, output, video, boxes_flag):
    for arguments, message in (
        ([video, tmp_path / "missing.mp4"], "No such file"),
        ([boxes_flag, video, video], "followed by 2 videos"),
        ([copy_video(video, tmp_path / "infrared/a.mp4")], "is not --modality=visible"),
        (["--detector=models/missing", video], "not a directory"),
    ):
        with pytest.raises(InputError, match=message):
            run_crop(output, *arguments)
    assert not output.exists()


def test_missing_library_names_extra(output, video, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(InputError, match=r'pip install "\.\[video\]"'):
        run_crop(output, video)


def test_transformers_detector_returns_people_in_frame_pixels(tmp_path):
    import torch
    import transformers

    backbone = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], out_features=["stage1"])
    sizes = {"d_model": 32, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "encoder_layers": 1, "decoder_layers": 1}
    config = transformers.DetrConfig(backbone_config=backbone, num_queries=1, id2label={0: "car", 1: "Person"}, **sizes)
    model = transformers.DetrForObjectDetection(config)
    box_layer, class_layer = model.bbox_predictor.layers[-1], model.class_labels_classifier
    box_layer.weight.data[:] = class_layer.weight.data[:] = 0
    box_layer.bias.data = torch.logit(torch.tensor([0.25, 0.5, 0.25, 0.5]))  # center and size, as fractions
    frame = Frame(0, 0.0, lambda: Pixels(DecodedImage(draw_frame(0)), aspect_ratio=2.0))
    for label, expected in (1, [[12, 16, 36, 48, 1]]), (0, np.empty((0, 5))):
        class_layer.bias.data = 20 * torch.eye(3)[label]
        model.save_pretrained(tmp_path / str(label))
        processor = transformers.DetrImageProcessor(size={"shortest_edge": 32, "longest_edge": 96})
        processor.save_pretrained(tmp_path / str(label))
        detections = PersonDetector(str(tmp_path / str(label)), 0.4).detect_people(frame)
        np.testing.assert_allclose(detections, expected, atol=1e-3)
    with pytest.raises(InputError, match="Cannot load --detector"):
        PersonDetector(str(tmp_path), 0.4).detect_people(frame)
