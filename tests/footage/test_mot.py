"""MOTChallenge files, as trackers, annotation tools and spreadsheets save them."""

import pytest
from PIL import Image

from hos_jax.footage.mot import open_mot_file
from ish_jax.io.errors import InputError
from tests.footage.support import assert_crops_show_rectangle, get_frames, read_rows, run_crop, write_boxes


def read_boxes(tmp_path, text, person_class=None):
    """Returns (0-based frame, id, left, top, right, bottom) for each box."""
    (tmp_path / "boxes.txt").write_bytes(text.encode())
    with open_mot_file(tmp_path / "boxes.txt", person_class) as boxes:
        return [
            (frame, track_id, *corners[:4])
            for frame in range(boxes.max_frame_number)
            for track_id, corners in zip(*boxes.get_boxes(frame), strict=True)
        ]


@pytest.mark.parametrize(
    "text",
    [
        "1,3,10.5,20,30,40,0.9,-1,-1,-1\n2,3,11,20,30,40,0.8,-1,-1,-1\n",
        "2,3,11,20,30,40\n1,3,10.5,20,30,40\n2,3,11,20,30,40",
        "\ufeff1;3;10,5;20;30;40;0,953;-1;-1;-1\r\n;;;;;;;;;\r\n2;3;11;20;30;40;0,8;-1;-1;-1\r\n",
        '"1","3","10,5","20","30","40"\r"2","3","11","20","30","40"\r',
        "1 3 10.5  20 30 40 -1 -1 -1 -1\n2 3 11 20 30 40 -1 -1 -1 -1\n",
        "1.0e+00\t3.0e+00\t1.05e+01\t20\t30\t40\t0\n2.00\t3\t11\t20\t30\t40\t0\n",
        "Tracks of the camera at the north door\n\nFrame,ID,bb_left,bb_top,bb_width,bb_height\n"
        "1,3,10.5,20,30,40\nFrame,ID,bb_left,bb_top,bb_width,bb_height\n2,3,11,20,30,40\n",
        "# track id,frame,x1,y1,x2,y2\n3,1,10.5,20,40.5,60\n3,2,11,20,41,60\n",
        "1,3,10.5,20,30,40,1,4.5,7.1,0\n2,3,11,20,30,40,1,5,7.3,0\n",
        "1,3,10.5,20,30,40,1,1,0.5\n2,3,11,20,30,40,1,1,1\n1,4,0,0,9,9,0,7,1\n1,5,0,0,9,9,1,3,1\n",
        "1,3,10.5,20,30,40\n1,-1,0,0,9,9\n1,4,5,5,0,9\n1,5,5,5,9,-2\n1,6,nan,nan,nan,nan\n2,3,11,20,30,40\n",
    ],
)
def test_forms_give_same_boxes(tmp_path, text):
    assert read_boxes(tmp_path, text) == [(0, 3, 10.5, 20, 40.5, 60), (1, 3, 11, 20, 41, 60)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no line of numbers"),
        ("1,1,0,0,9,9\n0,1,0,0,9,9", "line 2: the frame is 0, but MOTChallenge counts from 1"),
        ("1,1,0,0,9,9\n2,1,0,0", "line 2: the width is ''"),
        ("1,1,0,0\n2,1,0,0,9,9", "line 1"),
        ("x1,1,0,0,9,9\n2,1,0,0,9,9", "has the header"),
        ("1.5,1,0,0,9,9", "line 1: the frame is '1.5'"),
        ("1,1,0,0,inf,9", "line 1: the width is 'inf'"),
        ("1;1;1,024;0;9;9", "line 1: the left '1,024' is ambiguous"),
        ("1;1;1.024;0;9,5;9", "both '.' and ','"),
        ("1,1,0.2,0.2,0.1,0.5", "not fractions"),
        ("1,1,5,5,0,0", "no box of a person"),
        ("1,1,0,0,9,9\n1,1,5,0,9,9", "lines 1 and 2: the id 1 has two boxes in frame 1"),
        ("1,1,0,0,9,9,0.9,0,-1\n1,2,0,0,9,9,0.8,2,-1", "classes 0, 2. Pass the class of people as --person_class"),
    ],
)
def test_invalid_file_is_rejected(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_boxes(tmp_path, text)


def test_person_class_selects_boxes(tmp_path):
    assert read_boxes(tmp_path, "1,1,0,0,9,9,0.9,0,-1\n1,2,0,0,9,9,0.8,2,-1", 0) == [(0, 1, 0, 0, 9, 9)]


def test_boxes_are_clipped_and_outside_boxes_are_reported(tmp_path, output, video, caplog):
    (tmp_path / "boxes.txt").write_text("1,1,-5,-5,20,30\n1,2,90,50,20,30\n2,1,96,0,20,30\n2,2,5,5,0,30\n")
    rows = run_crop(output, f"--boxes={tmp_path / 'boxes.txt'}", video)
    assert [list(row.values())[-4:] for row in rows] == [["0", "0", "15", "25"], ["90", "50", "6", "14"]]
    assert [Image.open(output / row["path"]).size for row in rows] == [(15, 25), (6, 14)]
    assert "skipped 1 boxes that are empty, the first on line 4" in caplog.text
    assert "cover no pixel of the frame, the first of them id 1 in frame 2, of 96 x 64 pixels" in caplog.text


def test_file_with_only_outside_boxes_is_rejected_and_can_be_corrected(tmp_path, output, video):
    (tmp_path / "boxes.txt").write_text("1,1,500,500,20,30\n")
    with pytest.raises(InputError, match="No box is left"):
        run_crop(output, f"--boxes={tmp_path / 'boxes.txt'}", video)
    assert len(run_crop(output, f"--boxes={write_boxes(tmp_path / 'boxes.txt')}", video)) == 10


def test_boxes_after_last_frame_are_reported(tmp_path, output, video):
    with pytest.raises(InputError, match="boxes up to frame 12, but the video ends at frame 10"):
        run_crop(output, f"--boxes={write_boxes(tmp_path / 'boxes.txt', range(12))}", video)
    assert len(read_rows(output)) == 10


def test_sampling_uses_frames_that_have_boxes(tmp_path, output, video):
    rows = run_crop(output, "--fps=2", f"--boxes={write_boxes(tmp_path / 'boxes.txt', [1, 3, 7, 9])}", video)
    assert get_frames(rows) == [1, 7]


def test_detections_without_ids_are_tracked(tmp_path, output, video):
    rows = run_crop(output, f"--boxes={write_boxes(tmp_path / 'det.txt', track_id=-1)}", video)
    assert get_frames(rows) == list(range(1, 10))
    assert {row["track"] for row in rows} == {"visible_a_1"}
    assert_crops_show_rectangle(output, rows)
