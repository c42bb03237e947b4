"""Paths as users type them, and writing that never leaves a file half written."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def user_path(text: str | Path) -> Path:
    """Expand `~` as a shell does: a name that is nobody's home stays as it is."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a draft to write, which then replaces `path` in one step; or leave `path` as it was.

    The draft has a folder to itself, so that what a killed writer left goes at the next write.
    """
    folder = path.with_name(f".{path.name}.draft")
    folder.mkdir(exist_ok=True)
    draft = folder / path.name
    try:
        yield draft
        with draft.open("r+b") as file:  # Windows syncs only a file that is open for writing.
            os.fsync(file.fileno())
        with suppress(PermissionError):  # Not every file system has modes.
            draft.chmod(folder.stat().st_mode & 0o666)  # The umask's choice, not the writer's.
        draft.replace(path)
    finally:
        shutil.rmtree(folder)


def write_atomic(path: Path, content: bytes | str) -> None:
    """Replace `path` with `content` in one step, or leave it as it was."""
    with replacing(path) as draft:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)
