"""YAML 1.2 to and from plain values, with limits on what aliases may expand to."""

import io
from functools import lru_cache
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.constructor import DuplicateKeyError, SafeConstructor
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.representer import SafeRepresenter
from ruamel.yaml.resolver import VersionedResolver

from hybridflow_utils.errors import InputError

MAX_VALUES = 200_000
MAX_CHARACTERS = 4_000_000
MAX_DEPTH = 30

_TAG = "tag:yaml.org,2002:"


def parse_yaml(text: bytes | str, where: str) -> Any:
    """Parse one YAML document into plain values, with no two of them shared."""
    try:
        return _unshared(_load(text))
    except MaxDepthExceededError as error:
        raise InputError(f"{where}: holds over {MAX_DEPTH} levels") from error
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = str(error.problem)
        if isinstance(error, DuplicateKeyError):  # The rest quotes both values, at any length.
            problem = problem.partition(" with value ")[0]
        raise InputError(f"{where}{line}: {problem}") from error
    except ReaderError as error:
        raise InputError(f"{where}: is not UTF-8 text ({error.reason})") from error
    except ValueError as error:
        raise InputError(f"{where}: {error}") from error
    except (LookupError, AssertionError, TypeError) as error:  # As from `!!bool x` or `%YAML 1.9`.
        raise InputError(f"{where}: has a tag or a directive that cannot be read") from error


def dump_yaml(content: Any) -> str:
    """YAML that `parse_yaml` reads back as `content`, and a YAML 1.1 reader such as PyYAML too."""
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.Representer, yaml.default_flow_style, yaml.width = _Representer, False, MAX_CHARACTERS
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(content, text)
    return text.getvalue()


@lru_cache(maxsize=2**14)
def _load(text: bytes | str) -> Any:
    """Parsing is slow, and a comparison reads the config of each of its runs several times."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor, yaml.max_depth = _Constructor, MAX_DEPTH
    yaml.composer.warn_double_anchors = False
    return yaml.load(text)


def _check_expansion(root: Node) -> None:
    """Refuse a document that is too large with its aliases written out, before any is."""
    values = characters = 0
    pending = [(root, 1)]
    while pending:
        node, depth = pending.pop()
        if isinstance(node, ScalarNode):
            characters += len(node.value)
        elif isinstance(node, MappingNode):
            pending += [(part, depth + 1) for pair in node.value for part in pair]
            values += len(node.value)
        else:
            pending += [(item, depth + 1) for item in node.value]
            values += len(node.value)
        if values > MAX_VALUES or characters > MAX_CHARACTERS or depth > MAX_DEPTH:
            raise InputError(
                f"holds over {MAX_VALUES:,} values, {MAX_CHARACTERS:,} characters or "
                f"{MAX_DEPTH} levels, with its aliases written out"
            )


def _unshared(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _unshared(item) for key, item in value.items()}
    return [_unshared(item) for item in value] if isinstance(value, list) else value


class _Constructor(SafeConstructor):
    def construct_document(self, node: Node) -> Any:
        _check_expansion(node)
        return super().construct_document(node)

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        """Dates, `=` and 2024_01 are text in YAML 1.2, though the library reads them as in 1.1."""
        kind = str(node.tag).removeprefix(_TAG)
        if kind in ("timestamp", "value") or (kind in ("int", "float") and "_" in node.value):
            return self.construct_scalar(node)
        return super().construct_object(node, deep)

    def flatten_mapping(self, node: Any) -> None:
        """The library looks for duplicate keys only in a mapping that has no `<<`."""
        own = [(key, value) for key, value in node.value if key.tag != f"{_TAG}merge"]
        if len(own) < len(node.value):
            self.construct_mapping(MappingNode(node.tag, own))
        super().flatten_mapping(node)


class _Representer(SafeRepresenter):
    """Writes text and floats so that YAML 1.1 and 1.2 agree: 'no' in quotes, and 1.0e-05."""

    _yaml_1_1 = VersionedResolver((1, 1))

    def represent_scalar(self, tag: Any, value: Any, style: Any = None, anchor: Any = None) -> Any:
        if tag == f"{_TAG}float" and "." not in value:
            value = value.replace("e", ".0e")
        elif tag == f"{_TAG}str":
            is_text = self._yaml_1_1.resolve(ScalarNode, value, (True, False)) == tag
            style = style if is_text and value.isprintable() else '"'
        return super().represent_scalar(tag, value, style, anchor)
