from pathlib import Path

import pytest
import yaml as yaml_1_1
from hypothesis import example, given
from hypothesis import strategies as st

from hybridflow_utils.errors import InputError
from hybridflow_utils.yaml_io import dump_yaml, parse_yaml


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[("1e2", 100.0), ("010", 10), ("0x1f", 31), ("-.5", -0.5), ("TRUE", True), ("~", None)],
        *[(text, text) for text in ("no", "on", "1:30", "2024-01-02", "08_15", "1_0.5", "=")],
    ],
)
def test_scalars_are_those_of_yaml_1_2(text, value):
    (read,) = parse_yaml(f"- {text}", "a.yaml")
    assert (read, type(read)) == (value, type(value))


def test_aliases_and_merges_give_values_of_their_own():
    read = parse_yaml("a: &a {x: [1], y: 2}\nb: &b {<<: *a, y: 3}\nc: {<<: *b}\nd: *a", "a.yaml")
    read["a"]["x"].append(2)
    assert read["b"] == read["c"] == {"x": [1], "y": 3} and read["d"] == {"x": [1], "y": 2}


def test_a_change_to_parsed_values_does_not_show_in_the_next_parse():
    parse_yaml("a: {x: [1]}", "a.yaml")["a"]["x"].append(2)
    assert parse_yaml("a: {x: [1]}", "a.yaml") == {"a": {"x": [1]}}


def nested(first, next_one, levels=12):
    """Anchors l0, l1, ..., each of which names the one before it eight times."""
    later = (next_one % ", ".join([f"*l{n}"] * 8) for n in range(levels))
    return "".join(f"l{n}: &l{n} {text}\n" for n, text in enumerate([first, *later]))


BOMBS = {
    "value": nested("[1]", "[%s]"),
    "key": nested("[1]", "[%s]") + "? *l12\n: 1",
    "inside a key": "? " + nested("[1]", "[%s]").replace("\n", "\n  ") + "\n: 1",
    "duplicate": nested("[1]", "[%s]") + "a: *l12\na: *l12",
    "merge": nested("{a: 1}", "{<<: [%s]}"),
    "empty merge": nested("{}", "{<<: [%s]}"),
    "pairs": nested("[1]", "!!pairs [a: [%s]]"),
    "text": nested("x" * 10_000, "[%s]", levels=4),
    "cycle": "a: &a [*a]",
    "merge cycle": "a: &a {<<: *a}",
    "chain": "l0: &l0 []\n" + "".join(f"l{n + 1}: &l{n + 1} [*l{n}]\n" for n in range(40)),
    "depth": "[" * 5000,
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_document_that_expands_past_the_limits_is_refused(name):
    with pytest.raises(InputError, match=r"^a\.yaml: holds over .*30 levels"):
        parse_yaml(BOMBS[name], "a.yaml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: {b: 1}\nc: 2\na: {b: 3}", 'a.yaml, line 3: found duplicate key "a"'),
        ("a: &a {x: 1}\nb:\n <<: *a\n y: 1\n y: 2", 'a.yaml, line 5: found duplicate key "y"'),
        ("? {a: 1}\n: 2", "a.yaml, line 1: found unhashable key"),
        ("a: *b", "a.yaml, line 1: found undefined alias 'b'"),
        ("a: !!bool x", "a.yaml: has a tag or a directive that cannot be read"),
        ("%YAML 1.9\n---\na: 1", "a.yaml: has a tag or a directive that cannot be read"),
    ],
)
def test_a_mistake_gets_one_short_message(text, message):
    with pytest.raises(InputError) as error:
        parse_yaml(text, "a.yaml")
    assert str(error.value) == message


TEXTS = st.text() | st.text("0189_.:-+eoxbyn ~#=<'\n", max_size=6)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXTS


@given(st.dictionaries(TEXTS, SCALARS | st.lists(SCALARS)))
@example({"z": ["no", "1e3", "1:30", "0o17", "08", "2024-01-02", "\x85", "a  b " * 40], "<<": 1e-5})
def test_what_is_written_reads_back_in_order_under_both_versions(content):
    text = dump_yaml(content)
    assert repr(parse_yaml(text, "a.yaml")) == repr(yaml_1_1.safe_load(text)) == repr(content)


def test_a_stored_config_of_format_1_reads_as_it_was_written():
    stored = (Path(__file__).parents[1] / "testbed/format-1/config.yaml").read_bytes()
    assert repr(parse_yaml(stored, "config.yaml")) == repr(yaml_1_1.safe_load(stored))
