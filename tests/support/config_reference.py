"""The generated part of docs/reference/config.md. `make docs` writes it."""

import json
from pathlib import Path

from annotated_types import Ge, Gt, Le, Lt
from pydantic_core import to_jsonable_python

from flserver import methods
from hybridflow_utils.config_files import sections_in
from testbed.config import SECTIONS, Experiment, FileOptions

PAGE = Path(__file__).parents[2] / "docs" / "reference" / "config.md"
MARK = "<!-- `make docs` writes the rest of this page from the config models. -->\n"
BOUNDS = {Gt: "> {0.gt:,.15g}", Ge: "≥ {0.ge:,.15g}", Lt: "< {0.lt:,.15g}", Le: "≤ {0.le:,.15g}"}


def rows(model, prefix="", skip=()):
    for name, field in model.model_fields.items():
        if name in skip:
            continue
        inner = next(sections_in(field.annotation), None)
        default = "required"
        if not field.is_required():
            value = to_jsonable_python(field.get_default(call_default_factory=True))
            default = "" if inner and value else f"`{json.dumps(value).strip(chr(34))}`"
        limits = ", ".join(BOUNDS[type(m)].format(m) for m in field.metadata if type(m) in BOUNDS)
        limits = limits.replace(f"{2**64:.15g}", "2⁶⁴")
        meaning = (field.description or "").rstrip(".").replace("|", "\\|")
        yield f"| `{prefix}{name}` | {default} | {limits} | {meaning} |"
        if inner:
            yield from rows(inner, f"{prefix}{name}{'[]' * (default == '`[]`')}.")


def table(title, lines):
    return "\n".join(
        [f"\n{title}\n", "| Key | Default | Range | Meaning |", "|---" * 4 + "|", *lines]
    )


def page():
    parts = [table("## Top level", [*rows(Experiment, skip=SECTIONS), *rows(FileOptions)])]
    for name in SECTIONS:
        parts.append(table(f"## `{name}`", rows(Experiment.model_fields[name].annotation)))
    parts.append("\n## `training.options`, by method")
    sharing = {}
    for name in methods.METHODS:
        sharing.setdefault(methods.spec(name).Options, []).append(f"`{name}`")
    for options, names in sharing.items():
        if lines := list(rows(options)):
            parts.append(table(f"### {', '.join(names)}", lines))
    return PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK + "\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
