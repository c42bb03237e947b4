"""An experiment's config: read from a file and the command line, checked whole, and resolved."""

import copy
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, field_validator

from controller.config import ControllerConfig
from controller.core.schedulers import SCHEDULERS
from flclient.workloads.config import ClientConfig, DataConfig, ModelConfig
from flserver import methods
from flserver.config import TrainingConfig
from hybridflow_utils.config_files import (
    blame,
    locate,
    read_config,
    validate,
)
from hybridflow_utils.errors import InputError
from hybridflow_utils.files import user_path
from hybridflow_utils.settings import Settings, canonical, resolve, suggest
from hybridflow_utils.yaml_io import dump_yaml, parse_yaml
from mininet_topos.config import NetworkConfig
from testbed.keypaths import ABSENT, Key, Tree, differences, get, leaves, merged, put, split

SCENARIOS = {path.stem: path for path in Path(__file__).with_name("scenarios").glob("*.yaml")}
BUNDLED = set(SCENARIOS.values())
SECTIONS = ("network", "controller", "training", "data", "model", "client")
#: Keys that hold either a file's name or a bundled name.
NAME_OR_FILE_KEYS = ("extends", "network.topology")
FILE_KEYS = (
    *NAME_OR_FILE_KEYS,
    "data.path",
    "controller.keys",
    "controller.state_file",
    "controller.openflow_tls.key",
    "controller.openflow_tls.certificate",
    "controller.openflow_tls.ca",
)
IMPORT_PATH = re.compile(r"(\w+)[\w.]*:[\w.]+")
VARIANT_NAME = re.compile(r"\w[\w.+-]{0,63}")
DEFAULT_METHOD = "tuned"
HEADER = "# The whole config of this run, as hybridflow resolved it.\n"


def method_name(name: str) -> str:
    """A bundled method's own spelling, or the import path that `name` is."""
    return canonical(name, methods.METHODS, "method")


class TargetFrom(Settings):
    """Where a comparison takes its target accuracy from."""

    method: str = Field(description="A method or variant. Runs all rounds first, for each seed.")
    share: float = Field(
        0.95, gt=0, le=1, description="The target is this share of that run's best value."
    )


class FileOptions(Settings):
    """The keys of a config file that say which experiments it describes. A run saves none."""

    extends: str | None = Field(
        None, description="A bundled scenario or another file, whose settings this file changes."
    )
    variants: dict[str, dict[str, Any]] = Field(
        {}, description="Names for `--methods` and `method`, each with a method and its settings."
    )
    sweep: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(
        {}, description="Keys, each with the values that `compare` runs, as with `--sweep`."
    )


class Experiment(Settings):
    """Everything that one run depends on."""

    method: str = Field(
        DEFAULT_METHOD, description="A bundled method, a variant or an import path."
    )
    seed: int = Field(
        1, ge=0, lt=2**32, description="Decides the traffic, the data split and the first model."
    )
    network: NetworkConfig = Field(default_factory=NetworkConfig)
    controller: ControllerConfig = Field(default_factory=ControllerConfig)
    training: TrainingConfig = Field(default_factory=TrainingConfig)
    data: DataConfig = Field(default_factory=DataConfig)
    model: ModelConfig = Field(default_factory=ModelConfig)
    client: ClientConfig = Field(default_factory=ClientConfig)
    per_method: dict[str, dict[str, Any]] = Field(
        {}, description="For each method named, settings that hold for it alone."
    )
    target_from: TargetFrom | None = Field(
        None, description="Sets a comparison's target, unless you set `training.target_accuracy`."
    )
    import_from: list[Path] = Field(
        [],
        description="Folders that import paths are looked up in, besides the config's own and the "
        "working directory.",
    )
    derived: dict[str, dict[str, Any]] = Field(
        {},
        description="In a run's `config.yaml`: the values that followed from others. Unless "
        "edited, they are worked out again when the file is run.",
    )

    _known_method = field_validator("method")(method_name)

    def tree(self) -> Tree:
        """The config as plain values."""
        return self.model_dump(mode="json")

    def to_yaml(self) -> str:
        """A file that `load` reads back as this config, from any working directory."""
        return HEADER + dump_yaml(self.tree())


@dataclass(frozen=True)
class Source:
    """A config file with the files that it extends and the overrides, before it is checked."""

    tree: Tree
    per_method: dict[str, Tree]
    options: FileOptions
    #: Where relative names are looked up, in order.
    folders: list[Path]
    #: Whether a file of the user's own, and not a bundled scenario, sets the target accuracy.
    states_target: bool

    def spelling(self, name: str) -> str:
        """A variant's or a bundled method's own spelling, or the import path that `name` is."""
        return canonical(name, [*methods.METHODS, *self.options.variants], "method")


def read(source: str | Path, overrides: Sequence[str] = ()) -> Source:
    """Read a file or a bundled scenario, and apply `key=value` overrides."""
    changes = [parse_override(text) for text in overrides]
    tree: Tree = {}
    folders, states_target = [Path.cwd()], False
    for path, layer in reversed(_layers(source, dict(changes).get(("extends",), ABSENT))):
        if path not in BUNDLED:
            folders.insert(0, path.resolve().parent)
            states_target |= get(layer, ("training", "target_accuracy")) is not ABSENT
        _forget_derived(layer)
        with blame(f"{source}: per_method"):
            layer["per_method"] = _per_method(layer.get("per_method") or {})
        with blame(f"{source}: variants"):
            layer["variants"] = _variants(layer.get("variants") or {})
        tree = merged(tree, {k: v for k, v in layer.items() if v is not None or k not in SECTIONS})
    special, default = tree.pop("per_method"), tree.get("method", DEFAULT_METHOD)
    sweep = tree.pop("sweep", None) or {}
    if isinstance(sweep, dict):  # An override of a swept key leaves that key one value.
        sweep = {".".join(k): values for k, values in leaves(sweep) if k not in dict(changes)}
    for key, value in changes:
        _override(tree, special, key, value)
    _anchor_files(tree, [Path.cwd()])
    with blame(f"{source}: variants"):
        variants = _variants(tree.pop("variants", None) or {})
    if str(default).lower() in {name.lower() for name in variants} - set(methods.METHODS):
        default = DEFAULT_METHOD
    for name, settings in variants.items():
        settings.setdefault("method", name if name.lower() in methods.METHODS else default)
    given = {"extends": tree.pop("extends", None), "sweep": tree.pop("sweep", sweep) or {}}
    options = validate(FileOptions, given | {"variants": variants}, str(source))
    return Source(tree, special, options, folders, states_target)


def load(source: str | Path, overrides: Sequence[str] = ()) -> Experiment:
    """The checked config of one run, with the values that follow from others."""
    file = read(source, overrides)
    tree, special, folders = file.tree, file.per_method, file.folders
    if isinstance(name := tree.get("method"), str):
        with blame(f"{source}: method"):
            name = file.spelling(name)
        if settings := file.options.variants.get(name):
            source = f"{source}: variants.{name}"
            _anchor_files(settings, folders)
            for key, value in leaves(settings):
                _override(tree, special, key, value)
    for name in SECTIONS:
        if tree.get(name) is None:
            tree[name] = {}
    tree["per_method"] = special

    general = validate(Experiment, tree, str(source))
    by_method = {name: _with(tree, settings, folders) for name, settings in special.items()}
    for name, its_tree in by_method.items():
        validate(Experiment, its_tree, f"{source}: per_method.{name}")
    given, tree = tree, by_method.get(general.method, tree)
    tree["import_from"] = extend_import_path(_texts(tree), [*general.import_from, *folders])
    config = validate(Experiment, tree, str(source))

    with blame(str(source)):
        following = {k: v for k, v in _following(config).items() if get(tree, k) is ABSENT}
    derived = {
        key: {"value": new} | ({} if get(given, key) is ABSENT else {"replaces": old})
        for key, old, new in differences(general.tree(), config.tree())
        if key[0] in SECTIONS
    }
    for key, value in following.items():
        put(tree, key, value)
        derived[key] = {"value": value}
    tree["derived"] = {".".join(key): entry for key, entry in derived.items()}
    return validate(Experiment, tree, str(source))


def find(source: str | Path) -> Path:
    """The file that a path or a bundled scenario's name stands for."""
    path = user_path(source)
    if not path.is_file() and str(source).lower() in SCENARIOS:
        return SCENARIOS[str(source).lower()]
    if not path.exists():
        hint = "" if path.suffix else f" or bundled scenario; {suggest(path.name, SCENARIOS)}"
        raise InputError(f"{source}: no such file{hint}")
    return path


def extend_import_path(names: Iterable[str], folders: Iterable[Path]) -> list[Path]:
    """Put on `sys.path`, and return, the folders that hold the modules of import paths."""
    modules = {match[1] for name in names if (match := IMPORT_PATH.fullmatch(name))}
    homes = [
        folder
        for folder in dict.fromkeys(folder.resolve() for folder in folders)
        if any((folder / name).is_dir() or (folder / f"{name}.py").is_file() for name in modules)
    ]
    sys.path += [str(folder) for folder in homes if str(folder) not in sys.path]
    return homes


def anchored(dotted: str, value: Any, folders: Sequence[Path]) -> Any:
    """A key's value, made absolute if it is a file's name."""
    tree: Tree = {}
    put(tree, split(dotted), value)
    _anchor_files(tree, folders)
    return get(tree, split(dotted))


def _layers(source: str | Path, base: Any) -> list[tuple[Path, Tree]]:
    """A file and those that it extends, in that order. `base` replaces the first's `extends`."""
    layers: dict[Path, Tree] = {}
    path = find(source)
    layer = read_config(path)
    while True:
        layers[path] = layer
        _anchor_files(layer, [path.resolve().parent] * (path not in BUNDLED) + [Path.cwd()])
        name, base = layer.get("extends") if base is ABSENT else base, ABSENT
        if not isinstance(name, str):
            return list(layers.items())
        with blame(f"{source}: extends"):
            path = find(name)
            if any(map(path.samefile, layers)):
                raise InputError(f"{path} extends itself")
            layer = read_config(path)


def parse_override(text: str) -> tuple[Key, Any]:
    """The key and the value of `key=value`."""
    dotted, equals, value = text.partition("=")
    key = split(dotted.strip())
    if not equals or not all(key):
        raise InputError(f"'{text}' is not of the form key=value, such as training.rounds=10")
    # Anything but a number, a word or an opening bracket or quote is text, as in `my net #2.gml`.
    is_yaml = re.fullmatch(r"""[\[{'"].*|[\w.+~-]*\w|~|""", value.strip(), re.DOTALL)
    return key, parse_yaml(value, text) if is_yaml else value


def _override(tree: Tree, special: dict[str, Tree], key: Key, value: Any) -> None:
    """Set one key. It wins over what `per_method` said of that key before."""
    if key[0] != "per_method":
        put(tree, key, value)
        for settings in special.values():
            put(settings, key, ABSENT)
        return
    given: Tree = {}
    put(given, key, value)
    if key == ("per_method",):
        special.clear()
    with blame("per_method"):
        for name, settings in _per_method(given["per_method"] or {}).items():
            for place, setting in leaves(settings):
                put(special.setdefault(name, {}), place, setting)


def _per_method(given: Any) -> dict[str, Tree]:
    """Each method's own settings as a tree, under the method's proper name."""
    trees = _named_trees(given, SECTIONS, "method a section, as in {tuned: {training.codec: none}}")
    special: dict[str, Tree] = {}
    for name, tree in trees.items():
        special = merged(special, {method_name(name): tree})
    return special


def _variants(given: Any) -> dict[str, Tree]:
    """Each variant's settings as a tree."""
    example = "name a section, as in {float32: {method: tuned, training.codec: none}}"
    variants = _named_trees(given, ("method", *SECTIONS), example)
    for name in variants:
        if not VARIANT_NAME.fullmatch(name):
            raise InputError(f"'{name}': a name has up to 64 letters, digits and any of _ . + -")
        if sum(other.lower() == name.lower() for other in variants) > 1:
            raise InputError(f"'{name}' is there twice, in different letter case")
    return variants


def _named_trees(given: Any, sections: Sequence[str], example: str) -> dict[str, Tree]:
    if not isinstance(given, dict) or not all(isinstance(one, dict) for one in given.values()):
        raise InputError(f"should give each {example}")
    trees: dict[str, Tree] = {str(name): {} for name in given}
    for name, settings in given.items():
        for key, value in leaves(settings):
            if key[0] not in sections:
                raise InputError(f"{name}: unknown section '{key[0]}'; {suggest(key[0], sections)}")
            put(trees[str(name)], key, value)
    return trees


def _with(tree: Tree, settings: Tree, folders: Sequence[Path]) -> Tree:
    _anchor_files(settings, folders)
    changed = copy.deepcopy(tree)
    for key, value in leaves(settings):
        if value != {}:
            put(changed, key, value)
    return changed


def _forget_derived(tree: Tree) -> None:
    """Take back what an earlier `load` derived, where nobody has edited it since."""
    if not isinstance(tree.get("derived"), dict):
        return
    for dotted, entry in tree.pop("derived").items():
        key = split(str(dotted))
        if get(tree, key) == get(entry, ("value",)):
            put(tree, key, get(entry, ("replaces",)))


def _anchor_files(tree: Tree, folders: Sequence[Path]) -> None:
    """Make file names absolute, from the first of `folders` that has the file."""
    for key in map(split, FILE_KEYS):
        if isinstance(name := get(tree, key), str) and name:
            found = locate(name, folders)
            if ".".join(key) not in NAME_OR_FILE_KEYS or found.is_file():
                put(tree, key, str(found))
    links = get(tree, ("network", "links"))
    for link in links if isinstance(links, list) else ():
        if isinstance(trace := get(link, ("trace",)), str):
            link["trace"] = str(locate(trace, folders))
    if isinstance(listed := tree.get("import_from"), list):
        tree["import_from"] = [folders[0] / str(folder) for folder in listed]


def _texts(tree: Tree) -> list[str]:
    return [value for _, value in leaves(tree) if isinstance(value, str)]


def _following(config: Experiment) -> dict[Key, Any]:
    """The values that follow from the method and the network, once those are checked."""
    with blame("method"):
        scheduler = methods.spec(config.method).scheduler
    methods.check(config.method, config.training)
    with blame("controller.scheduler"):
        if ":" in canonical(config.controller.scheduler, SCHEDULERS, "scheduler"):
            resolve(config.controller.scheduler, SCHEDULERS, "scheduler")
    if ":" in config.network.background.law:
        with blame("network.background.law"):
            resolve(config.network.background.law, {}, "law")
    if config.data.path is not None and not config.data.path.is_dir():
        raise InputError(f"data.path: {config.data.path} is not a folder")

    from mininet_topos import topology  # Imports networkx, which no mistake above waits for.

    layout = topology.build(config.network, config.seed)
    told = topology.controller_settings(layout, config.network)
    if config.training.min_clients > len(layout.clients):
        raise InputError(f"training.min_clients: the network has {len(layout.clients)} clients")
    if config.training.strategy:
        from flserver.aggregation.strategy import (
            find_strategy,  # Imports Flower, so it is the last check.
        )

        find_strategy(config.training.strategy)
    return {
        ("controller", "scheduler"): scheduler,
        **{("controller", key): value for key, value in told.items()},
        ("training", "min_clients"): len(layout.clients),
    }
