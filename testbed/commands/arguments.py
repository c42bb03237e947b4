"""What the subcommands share: paths and lists as users type them, and the check for an extra."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from flserver.errors import RunError
from hybridflow_utils.errors import InputError
from hybridflow_utils.files import user_path


class _UserPath(click.Path):
    """A shell leaves the `~` of `--out=~/runs` as it is."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(user_path(value), param, ctx)


PATH = _UserPath(path_type=Path)


def listed(text: str, option: str) -> list[str]:
    items = text.replace(",", " ").split()
    if not items:
        raise InputError(f"{option} is empty")
    return items


def require(extra: str, *modules: str) -> None:
    if missing := [name for name in modules if find_spec(name) is None]:
        raise RunError(
            f"this command needs {', '.join(missing)}. Install HybridFLow again with its "
            f"'{extra}' extra: in a clone, pip install '.[{extra}]'"
        )
