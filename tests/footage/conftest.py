import pytest

from tests.footage.support import write_boxes, write_video


@pytest.fixture
def output(tmp_path):
    return tmp_path / "crops"


@pytest.fixture
def boxes_flag(tmp_path):
    return f"--boxes={write_boxes(tmp_path / 'boxes.txt')}"


@pytest.fixture(scope="session")
def video(tmp_path_factory):
    """Ten frames, which tests must not change."""
    return write_video(tmp_path_factory.mktemp("videos") / "door" / "a.mp4")
