"""A run goes on with the network that it began with."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from hybridflow_utils.errors import InputError
from mininet_topos.topology import build
from testbed import folder, outline
from testbed.config import load

FORMAT_1 = Path(__file__).parents[1] / "testbed" / "format-1"


def test_an_older_run_keeps_its_links(tmp_path):
    out = Path(shutil.copytree(FORMAT_1, tmp_path / "run"))
    a, b = next(iter(build(load(out / "config.yaml").network, 1).links))
    saved = yaml.safe_load((out / "config.yaml").read_bytes())
    saved["network"]["links"] = [
        {"a": a, "b": b, "capacity_mbps": 5},
        {"a": b, "b": a, "capacity_mbps": 50},
    ]
    told = saved["controller"]["links"] = [{"a": a, "b": b, "capacity_mbps": 50.0}]
    saved["derived"]["controller.links"] = {"value": told}
    (out / "config.yaml").write_text(yaml.safe_dump(saved))
    for _ in range(2):
        typed = [f"network.links={json.dumps(saved['network']['links'])}"]
        typed += ["network.capacity_mbps=null", "network.latency_ms=null"]
        config = outline.as_begun(load(out / "config.yaml", typed), out)
        links = build(config.network, 1).links
        assert [links[ends].capacity_mbps for ends in ((a, b), (b, a))] == [50, 50]
        assert {(link.capacity_mbps, link.latency_ms) for link in links.values()} == {
            (10, 2),
            (50, 2),
        }
        assert config.controller.capacity_of(a, b) == 50
        assert config == outline.as_begun(load(out / "config.yaml"), out)
        folder.save_config(config, out)
        folder.admit(config, out, resume=True)


def test_a_resume_notices_a_changed_delay_in_the_file(tmp_path):
    out, net = Path(shutil.copytree(FORMAT_1, tmp_path / "run")), tmp_path / "net.csv"
    net.write_text("source,target,latency_ms\na,b,5\n")
    config = load("demo", [f"network.topology={net}", "network.latency_ms=null"])
    folder.save_config(config, out)
    (out / outline.NAME).write_text(json.dumps(outline.describe(build(config.network, 1))))
    assert outline.as_begun(config, out) is config
    folder.admit(config, out, resume=True)
    net.write_text("source,target,latency_ms\na,b,6\n")
    with pytest.raises(InputError, match="no longer the network"):
        folder.admit(config, out, resume=True)
