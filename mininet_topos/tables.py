"""Reading a CSV file as spreadsheets save it."""

import csv
import io
import re
from collections.abc import Iterator, Sequence

from hybridflow_utils.errors import InputError

DELIMITERS = ",;\t|"
MAX_TITLE_LINES = 20

_GROUPED = re.compile(r"[1-9]\d{0,2}\.\d{3}")


def rows(content: bytes, required: Sequence[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row below the header that names the `required` columns, with its line number.

    Those columns may have any letter case, and every row must fill them.
    """
    try:
        text = content.decode("utf-8-sig")
        yield from _rows(list(io.StringIO(text, newline=None)), required)
    except UnicodeDecodeError as error:
        raise InputError("is not UTF-8 text; save it as CSV UTF-8") from error
    except csv.Error as error:
        raise InputError(f"is not CSV: {error}") from error


def _rows(lines: list[str], required: Sequence[str]) -> Iterator[tuple[int, dict[str, str]]]:
    start, delimiter, header = _header(lines, required)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        cells, line = [cell.strip() for cell in row], start + reader.line_num
        if not any(cells) or cells[0].startswith("#") or _names(cells, required) == header:
            continue
        if any(cells[len(header) :]):
            raise InputError(f"line {line}: has more cells than the header")
        if delimiter == ";" and (unclear := next(filter(_GROUPED.fullmatch, cells), None)):
            raise InputError(
                f"line {line}: between semicolons '{unclear}' is ambiguous; "
                f"write {unclear.replace('.', '')} or {unclear}0"
            )
        named = dict(zip(header, cells, strict=False))
        if missing := [name for name in required if not named.get(name)]:
            raise InputError(f"line {line}: has no {missing[0]}")
        yield line, named


def _header(lines: list[str], required: Sequence[str]) -> tuple[int, str, list[str]]:
    """The header's line number, its delimiter and its names."""
    for number, line in enumerate(lines[:MAX_TITLE_LINES], start=1):
        for delimiter in DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            header = _names(cells, required)
            if set(required) <= set(header):
                if twice := [name for name in header if name and header.count(name) > 1]:
                    raise InputError(f"line {number}: has two columns named {twice[0]}")
                return number, delimiter, header
    raise InputError(f"needs a header with the columns {' and '.join(required)}")


def _names(cells: list[str], required: Sequence[str]) -> list[str]:
    names = (cell.strip() for cell in cells)
    plain = ((name, "_".join(name.lower().split())) for name in names)
    return [key if key in required else name for name, key in plain]
