import json
from pathlib import Path

import pytest
import yaml

from controller import config as controller_config
from hybridflow_utils.errors import InputError
from testbed.config import SCENARIOS, Experiment, FileOptions, load
from testbed.emulation.job import EmulationJob, User
from tests.support import config_reference

CLEAN = """\
method: smartflow
network:
  backend: sim
  topology: gabriel/10/0
  capacity_mbps: 100
  background: {protocol: udp}
training:
  rounds: 10
  target_accuracy: 0.5
"""
RING = {
    "nodes": [{"id": n} for n in range(3)],
    "edges": [{"source": n, "target": (n + 1) % 3} for n in range(3)],
}


def file(content, name="config.yaml"):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("100", "1e2").replace("rounds: 10", "rounds: 1E1").replace("0.5", "5e-1"),
        CLEAN.replace("rounds: 10", "rounds: 010").replace("100", '"100"'),
        CLEAN.replace("smartflow", "SmartFLow").replace("sim", "SIM").replace("udp", "UDP"),
        "---\n# Résumé\n" + CLEAN + "data:\n",
        json.dumps(yaml.safe_load(CLEAN)),
    ],
    ids=["crlf", "bom", "utf-16", "exponents", "padded", "case", "empty section", "json"],
)
def test_a_file_as_users_save_it_reads_like_the_clean_one(content):
    config = load(file(content))
    assert config == load(file(CLEAN))
    assert (config.method, config.network.capacity_mbps, config.training.rounds) == (
        ("smartflow", 100, 10)
    )


BOMB = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("netwrok: {}", "unknown key 'netwrok'; did you mean 'network'?"),
        ("Method: tuned", "did you mean 'method'?"),
        ("network: {background: {protcol: udp}}", "did you mean 'protocol'?"),
        ("network: {links: [{a: 1, b: 2, capacity: 3}]}", "did you mean 'capacity_mbps'?"),
        ("rounds: 3", "it belongs under 'training'"),
        ("method: hybridflw", "did you mean 'hybridflow'?"),
        ("controller: {scheduler: gredy}", "did you mean 'greedy'?"),
        ("training: {options: {momentun: 0.5}}", "did you mean 'momentum'?"),
        ("training: {options: {rate: true}}", "of method 'tuned': rate: should be a number, not t"),
        ("method: shortest\ntraining: {options: {x: 1}}", "unknown key 'x'; there are none"),
        ("training: {strategy: {name: FedFoo}}", "training.strategy.name: unknown strategy 'FedF"),
        ("seed: 1\nmethod: tuned\nseed: 2", 'line 3: found duplicate key "seed"'),
        ("training: {rounds: 0}", "training.rounds: should be greater than or equal to 1, not 0"),
        ("training: {rounds: true}", "training.rounds: should be a number, not true"),
        ("network: {links: [{a: 1, b: 2, load: true}]}", "network.links.0.load: should be a num"),
        ("network: {background: {law: 'no_such_module:f'}}", "background.law: cannot import"),
        ("training: {target_accuracy: 80%}", "training.target_accuracy"),
        ("training: {min_clients: 99}", "the network has 15 clients"),
        ("network: {capacity_mbps: .nan}", "network.capacity_mbps"),
        ("network:\n  capacity_mbps: 1,5", "not '1,5'"),
        ("network: sim", "network: should be a section"),
        ("network: {topology: gabriel/15/99}", "network.topology"),
        ("data: {path: nowhere}", "nowhere is not a folder"),
        ("method: no_such_module:Mine", "cannot import method"),
        ("per_method: {fedasync: {training.rounds: x}}", "per_method.fedasync: training.rounds"),
        ("per_method: {fedasync: {seed: 2}}", "unknown section 'seed'"),
        ("per_method: [tuned]", "per_method: should give each method a section"),
        ("variants: {a: {seed: 2}}", "variants: a: unknown section 'seed'"),
        ("variants: {a b: {}}", "variants: 'a b': a name has"),
        ("variants: {a: {}, A: {}}", "twice"),
        ("method: a\nvariants: {a: {training.rounds: x}}", "variants.a: training.rounds"),
        ("method: flaot\nvariants: {float: {}}", "did you mean 'float'?"),
        ("sweep: {training.rounds: 3}", "sweep.training.rounds: should be a valid list"),
        ("extends: e1-smal", "extends: e1-smal: no such file or bundled scenario; did you mean"),
        ("extends: config.yaml", "extends itself"),
        ("network:\n\tbackend: sim", "line 2"),
        ("- a list", "key: value"),
        ("seed: !!python/object/apply:os.getpid []", "line 1"),
        ("# é".encode("latin-1"), "not UTF-8"),
        ("#" * (2**20 + 1), "limit of 1 MiB"),
        ("a: &a [*a]", "levels"),
        ("a: " + "[" * 2000, "levels"),
        (BOMB, "values"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_mistake_names_the_file_the_key_and_the_cause(content, words):
    with pytest.raises(InputError) as error:
        load(file(content))
    assert str(error.value).startswith("config.yaml")
    assert words in str(error.value)


def test_overrides_take_numbers_null_lists_and_plain_text():
    file(json.dumps(RING), "my net #2: é.json")
    config = load(
        file(CLEAN),
        [
            "network.capacity_mbps=2.5e1",
            "training.target_accuracy=null",
            "network.topology=my net #2: é.json",
            "network.links=[{a: 1, b: 2, capacity_mbps: 1e1}]",
        ],
    )
    assert config.network.capacity_mbps == 25
    assert config.training.target_accuracy is None
    assert config.network.topology == str(Path("my net #2: é.json").resolve())
    assert config.network.links[0].capacity_mbps == 10
    assert config.training.rounds == 10


def test_a_relative_path_starts_from_the_configs_folder():
    file("not the one", "réseau.json")
    topology = file(json.dumps(RING), "mes essais/réseau.json")
    config = load(file("network: {topology: réseau.json}", "mes essais/a.yaml"))
    assert config.network.topology == str(topology.resolve())
    assert config.training.min_clients == 3


def test_the_controller_follows_network_and_method_unless_set():
    network = ["network.capacity_mbps=7", "network.links=[{a: 2, b: 1, capacity_mbps: 3}]"]
    network.append(f"network.topology={file(json.dumps(RING), 'ring.json')}")
    controller = load("demo", [*network, "method=freecap"]).controller
    assert controller.scheduler == "freecap"
    assert [controller.capacity_of(*link) for link in ((1, 2), (2, 3))] == [3, 7]
    stated = ["controller.scheduler=greedy", "controller.capacity_mbps=50", "controller.links=[]"]
    controller = load("demo", [*network, *stated, "method=freecap"]).controller
    assert (controller.scheduler, controller.capacity_of(1, 2)) == ("greedy", 50)


def test_a_saved_config_reads_back_and_follows_a_new_method_or_network():
    first = load("demo", ["method=shortest"])
    saved = file(first.to_yaml())
    assert yaml.safe_load(saved.read_text())["controller"]["scheduler"] == "shortest"
    assert load(saved) == first
    again = load(saved, ["method=hybridflow", "network.capacity_mbps=3", "network.clients=4"])
    assert (again.controller.scheduler, again.controller.capacity_mbps) == ("greedy", 3)
    assert again.training.min_clients == 4


def test_text_that_looks_like_a_number_is_saved_as_text():
    values = {"lr": "1e-3", "site": "08", "flag": "no", "time": "1:30", "rate": 1e-7, "n": 8}
    saved = file(load(file(json.dumps({"client": {"run_config": values}}))).to_yaml())
    assert load(saved).client.run_config == values
    assert yaml.safe_load(saved.read_text())["client"]["run_config"] == values


def test_an_emulated_runs_processes_get_the_config_as_it_is():
    config = load(file(PER_METHOD), ["method=fedasync", "client.run_config={a: 1.0, b: '1'}"])
    job = EmulationJob(out="a", resume=True, quiet=True, user=User.current(), config=config)
    assert (
        EmulationJob.model_validate_json(job.model_dump_json()).config.to_yaml() == config.to_yaml()
    )


def test_the_controller_takes_an_experiments_file_and_no_other_key_beside_its_section():
    assert set(controller_config.EXPERIMENT_KEYS) == {
        *Experiment.model_fields,
        *FileOptions.model_fields,
    }
    whole = load("demo", ["network.capacity_mbps=7"]).to_yaml()
    assert controller_config.load(file(whole)).capacity_mbps == 7
    with pytest.raises(InputError, match=r"config\.yaml: .*: 'capacity_mbps', 'schedular'; indent"):
        controller_config.load(file("controller:\ncapacity_mbps: 10\nschedular: greedy"))


def test_a_saved_config_keeps_what_was_stated_or_edited():
    stated = load("demo", ["method=shortest", "controller.scheduler=shortest"]).to_yaml()
    assert load(file(stated), ["method=tuned"]).controller.scheduler == "shortest"
    edited = load("demo").to_yaml().replace("  scheduler: tuned", "  scheduler: freecap")
    assert load(file(edited)).controller.scheduler == "freecap"


PER_METHOD = """\
training: {codec: int8}
per_method:
  FedAsync:
    training.options.alpha: 0.5
    training: {codec: none}
    controller: {scheduler: freecap}
"""


def test_per_method_settings_hold_for_that_method_alone_even_once_saved():
    special = load(file(PER_METHOD), ["method=fedasync"])
    assert (special.training.options, special.training.codec) == ({"alpha": 0.5}, "none")
    assert special.controller.scheduler == "freecap"
    saved = file(special.to_yaml(), "saved.yaml")
    assert load(saved) == special
    for source in ("config.yaml", saved):
        other = load(source, ["method=tuned"])
        assert (other.training.options, other.training.codec) == ({}, "int8")
        assert other.controller.scheduler == "tuned"


def test_an_override_wins_over_per_method_and_can_set_it():
    path = file(PER_METHOD)
    config = load(path, ["method=fedasync", "training.options.alpha=0.1"])
    assert config.training.options == {"alpha": 0.1}
    assert load(file(config.to_yaml(), "saved.yaml")) == config
    config = load(path, ["method=fedasync", "per_method.fedasync.training.options.a=2"])
    assert config.training.options == {"alpha": 0.5, "a": 2}


VARIANTS = """\
method: hybridflow
per_method: {tuned: {training.codec: int8, training.rounds: 7}}
variants:
  Float32: {method: tuned, training.codec: none}
  eager: {training: {options: {lam: 0.1}}}
  fedasync: {training.options.alpha: 0.2}
"""


def test_a_variant_is_a_method_whose_settings_win_over_per_method_and_overrides():
    path = file(VARIANTS)
    config = load(path, ["method=float32", "training.codec=int4"])
    assert (config.method, config.training.codec, config.training.rounds) == ("tuned", "none", 7)
    assert load(file(config.to_yaml(), "saved.yaml")) == config
    config = load(path, ["method=eager", "variants.eager.training.options.delta=0.3"])
    assert (config.method, config.training.options) == ("hybridflow", {"lam": 0.1, "delta": 0.3})
    assert load(path, ["method=fedasync"]).method == "fedasync"


def test_a_file_extends_another_whose_paths_start_from_its_own_folder():
    topology = file(json.dumps(RING), "shared/ring.json")
    file("extends: demo\nnetwork: {topology: ring.json, clients: 3}", "shared/base.yaml")
    path = file("extends: ../shared/base.yaml\ntraining: {rounds: 3}\nclient:", "mine/a.yaml")
    changes = [f"network.topology={topology}", "network.clients=3", "training.rounds=3"]
    assert load(path) == load("demo", changes)
    assert load(path, ["extends=e1-small"]) == load("e1-small", ["training.rounds=3"])


def test_an_import_path_resolves_beside_the_config_and_from_its_saved_copy():
    source = "from flserver.methods.synchronous import FreeCapacity\nclass Mine(FreeCapacity): ..."
    file(source, "study/lab_code/mine.py")
    path = file("method: lab_code.mine:Mine", "study/a.yaml")
    config = load(path, ["per_method.lab_code.mine:Mine.training.rounds=3"])
    assert (config.controller.scheduler, config.training.rounds) == ("freecap", 3)
    assert config.import_from == [Path("study").resolve()]
    assert load(file(config.to_yaml(), "runs/a/config.yaml")) == config


@pytest.mark.parametrize("name", ["demo", "e1", "e2", "e3", "e1-small", "e2-small", "e3-small"])
def test_each_bundled_scenario_loads_with_the_default_method(name):
    assert load(name).method == "tuned"
    assert load(name.upper()) == load(SCENARIOS[name])


def test_the_reference_page_is_in_step_with_the_models():
    written = config_reference.PAGE.read_text(encoding="utf-8")
    assert written == config_reference.page(), "run `make docs`"


def test_the_examples_on_the_reference_page_load():
    blocks = config_reference.PAGE.read_text(encoding="utf-8").split("```yaml\n")[1:]
    assert (
        [load(file(block.partition("```")[0])).seed for block in blocks] == [1] * len(blocks) != []
    )
