import csv
import io
import random
from pathlib import Path

import pytest

from ish_jax.io.csv_reader import open_csv
from ish_jax.io.errors import InputError


@pytest.fixture
def read_records(tmp_path):
    def read(content, required_columns=("path",), **options):
        (tmp_path / "a.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        with open_csv(tmp_path / "a.csv", required_columns, **options) as file:
            return [cells for _, cells in file.records]

    return read


@pytest.mark.parametrize("seed", range(40))
def test_random_table_in_random_dialect_round_trips(seed, read_records):
    rng = random.Random(seed)
    values = ["a", "007", "Zoë", "Path", 'a "b"', "1,5", "x;y", "p|q", "t\tu", "two\nlines", "", "=1"]
    records = [[f"{index}.jpg", *rng.choices(values, k=3)] for index in range(rng.randint(1, 20))]
    text = io.StringIO()
    writer = csv.writer(
        text,
        delimiter=rng.choice(",;\t|"),
        quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
        lineterminator=rng.choice(["\n", "\r\n", "\r"]),
    )
    writer.writerows(rng.choice([[], [["Export", "", "", ""], []]]))
    writer.writerow([rng.choice(["path", "PATH", " Path "]), "identity", "camera", "note"])
    for record in records:
        writer.writerows([record, *rng.choice([[], [[]], [[""] * 4]])])
    assert read_records(rng.choice(["", "\ufeff"]) + text.getvalue()) == records


@pytest.mark.parametrize("seed", range(20))
def test_stray_quotes_never_drop_records(seed, read_records):
    rng = random.Random(seed)
    for _ in range(30):
        cells = [[f"{row}.jpg", "anna", "gate"] for row in range(6)]
        for _ in range(rng.randint(1, 3)):
            row, column = rng.randrange(6), rng.randrange(3)
            cells[row][column] = rng.choice(['"{}', '{}"']).format(cells[row][column])
        text = "\n".join(["path,identity,camera", *map(",".join, cells)]) + rng.choice(["", "\n"])
        try:
            record_count = len(read_records(text, pad_short_records=True))
        except InputError as error:
            message = str(error)
            assert ", line " in message
        else:
            assert record_count == 6, text


def test_unclosed_quote_is_rejected_with_its_line_number(read_records):
    with pytest.raises(InputError, match="line 3: a quote is not closed"):
        read_records((Path(__file__).parent / "files/containers/unclosed_quote.csv").read_bytes(), ["set"])


def test_cell_that_equals_a_column_name_is_not_a_header(read_records):
    assert read_records("path,camera\na.jpg,Path\nb.jpg,gate\n") == [["a.jpg", "Path"], ["b.jpg", "gate"]]


def test_repeated_header_may_reorder_columns(read_records):
    assert read_records('path,camera\na,1\n\ufeff"Camera",path\n2,b\n') == [["a", "1"], ["b", "2"]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("path\nZoë".encode("cp1252"), "not UTF-8"),
        ("path\na".encode("utf-16-le"), "not UTF-8"),
        ("", "no header row"),
        ("path,x,X\n", "'x' occurs 2 times"),
        ("path,x\na,1,2\n", "line 2 has 3 cells"),
        ("path,x\n\na\n", "line 3 has 1 cells"),
        ("a.jpg,1,2\npath,x,y\nz.jpg,1,2\n", "line 1 has a value for every column"),
        ("path\n" + "a" * 200_000, "line 2: .*too long"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_file_is_rejected(content, cause, read_records):
    with pytest.raises(InputError, match=cause):
        read_records(content)
