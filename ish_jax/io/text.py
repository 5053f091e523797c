"""Normalizes user-supplied names, and prints them in messages, tables and CSV without side effects."""

import csv
import numbers
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Literal, TextIO

from ish_jax.io.errors import InputError

MAX_NAME_LENGTH = 256

# C0 and C1 controls, line separators, bidirectional overrides, and the surrogates of undecodable file names.
_CONTROL_CHARACTER = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# Also the start of a character reference, and an underscore that is not inside a word.
_MARKDOWN_SYNTAX = re.compile(r"[|<\[`\\*~$]|&(?=#?\w+;)|(?<![^\W_])_|_(?![^\W_])")
_TABULATE_FORMATS = {"plain": "plain", "markdown": "pipe", "latex": "latex_booktabs"}


def normalize_name(name: str) -> str:
    """Returns `name` stripped, in Unicode form NFC, with no-break spaces as spaces. Do not apply it to file paths."""
    return unicodedata.normalize("NFC", name.strip().replace("\N{NO-BREAK SPACE}", " "))


def parse_name(name: str, description: str) -> str:
    """Normalizes an identity, label, camera or track name and checks its length.

    Args:
        name: The text as the user supplied it.
        description: The subject of the error message, such as "the identity".

    Returns:
        The result of `normalize_name`.

    Raises:
        InputError: If the name is longer than `MAX_NAME_LENGTH` characters.
    """
    name = normalize_name(name)
    if len(name) > MAX_NAME_LENGTH:
        raise InputError(
            f"{description} {name[:20]!r}... has {len(name):,} characters; the limit is {MAX_NAME_LENGTH}."
        )
    return name


def escape_control_characters(text: str, keep_newlines: bool = False) -> str:
    """Replaces each control character with its Python escape sequence, so that a terminal does not interpret it.

    Args:
        text: A name or a message.
        keep_newlines: Whether to leave line feeds unchanged, as a multi-line message requires.

    Returns:
        The escaped text.
    """
    if keep_newlines:
        return "\n".join(map(escape_control_characters, text.split("\n")))
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def print_text(text: str, stream: TextIO) -> None:
    """Writes `text` and a line feed to `stream`, escaping the characters that its encoding cannot represent."""
    stream.write(_escape_unencodable(text, stream) + "\n")


def format_table(
    rows: Iterable[Sequence[object]],
    headers: Sequence[str],
    style: Literal["plain", "markdown", "latex"] = "plain",
    float_format: str = ".3f",
    right_aligned: Sequence[int] | None = None,
) -> str:
    """Formats a table. Strings are escaped for the style and never parsed as numbers, so "007" stays "007".

    Args:
        rows: The cells of each row. None is an empty cell.
        headers: The column names.
        style: The output syntax.
        float_format: The format specification for floating-point cells.
        right_aligned: The indices of the right-aligned columns. The default is the columns that contain only numbers.

    Returns:
        The table, without a trailing line feed.
    """
    import tabulate

    def format_cell(cell: object) -> str:
        if cell is None:
            return ""
        if isinstance(cell, numbers.Real) and not isinstance(cell, numbers.Integral):
            return format(cell, float_format)
        text = escape_control_characters(str(cell))
        return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", text) if style == "markdown" else text

    rows = list(rows)
    if right_aligned is None:
        columns = enumerate(zip(*rows, strict=True))
        right_aligned = [index for index, cells in columns if all(isinstance(c, numbers.Real | None) for c in cells)]
    alignments = ["right" if index in right_aligned else "left" for index in range(len(headers))]
    return tabulate.tabulate(
        [[format_cell(cell) for cell in row] for row in rows],
        [format_cell(header) for header in headers],
        tablefmt=_TABULATE_FORMATS[style],
        disable_numparse=True,
        colalign=alignments if rows else None,
    )


def write_csv(stream: TextIO, rows: Iterable[Sequence[object]]) -> None:
    """Writes CSV in which no string can run as a spreadsheet formula or start a new record.

    Args:
        stream: An open text file.
        rows: The header and the records. Numbers are written unchanged, and None is an empty cell.
    """

    def escape_cell(cell: object) -> object:
        if not isinstance(cell, str):
            return cell
        text = _escape_unencodable(escape_control_characters(cell), stream)
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text

    csv.writer(stream, lineterminator="\n").writerows(map(escape_cell, row) for row in rows)


def _escape_unencodable(text: str, stream: TextIO) -> str:
    encoding = stream.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)
