"""The committed dashboard, provisioning and rules."""

import json
import re
import runpy
import subprocess
from pathlib import Path

import pytest
import yaml

from support.needs import program
from support.prometheus import GRAFANA, dashboard, panels


def promtool(*args):
    done = subprocess.run([program("promtool"), *map(str, args)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


# The classic schema is the one that older Grafanas import too.
@pytest.mark.filterwarnings("ignore:Prefer using dashboardv2")
def test_the_committed_dashboard_is_current():
    built = runpy.run_path(str(GRAFANA / "generate.py"))["build"]()
    assert json.loads(built) == dashboard(), "run: python grafana/generate.py"


def test_the_dashboard_imports_into_any_grafana():
    board = dashboard()
    assert board["uid"] == "toolsoak" and "id" not in board
    assert set(re.findall(r'"uid": "([^"]*)"', json.dumps(board))) == {"toolsoak", "${datasource}"}
    defined = {one["name"] for one in board["templating"]["list"]}
    assert set(re.findall(r"\$\{?([a-z]\w*)", json.dumps(board))) == defined == {"datasource", "run", "server_job"}
    assert "run:" not in json.dumps(board), "a recording rule may be missing there"


def test_the_top_row_answers_first_and_no_panels_overlap():
    top = [title for title, panel in panels().items() if panel["gridPos"]["y"] == 0]
    assert top == ["Verdict", "Corruption rate", "Baseline", "Onset", "Concurrency"]
    places = [panel["gridPos"] for panel in dashboard()["panels"]]
    cells = [(p["x"] + x, p["y"] + y) for p in places for x in range(p["w"]) for y in range(p["h"])]
    assert len(cells) == len(set(cells)) and max(x for x, _ in cells) == 23
    assert len({panel["id"] for panel in dashboard()["panels"]}) == len(places)


def test_grafana_knows_the_scrape_interval():
    [source] = yaml.safe_load((GRAFANA / "provisioning/datasources/prometheus.yaml").read_text())["datasources"]
    config = yaml.safe_load((GRAFANA / "prometheus/prometheus.yml").read_text())
    assert source["jsonData"]["timeInterval"] == config["global"]["scrape_interval"]


def test_promtool_accepts_the_config_and_its_rules():
    assert "7 rules found" in promtool("check", "config", GRAFANA / "prometheus/prometheus.yml")


def test_the_rules_pass_their_unit_tests():
    tests = Path(__file__).with_name("rules_test.yml")
    assert "SUCCESS" in promtool("test", "rules", tests)
    [group] = yaml.safe_load((GRAFANA / "prometheus/rules.yml").read_text())["groups"]
    assert all((rule.get("alert") or rule["record"]) in tests.read_text() for rule in group["rules"])
