"""The compose file as Compose resolves it, and its command lines as local processes. No container is started."""

import contextlib
import json
import os
import re
import subprocess
import tomllib

import httpx
import pytest
import yaml

from support import cli
from support.needs import ROOT, program
from support.prometheus import GRAFANA


def services(**variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("TOOLSOAK_", "COMPOSE_"))}
    command = [program("docker-compose"), "--env-file", os.devnull, "config", "--format", "json"]
    done = subprocess.run(command, cwd=ROOT, env=inherited | variables, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


def option(service, name):
    return service["command"][service["command"].index(name) + 1]


def test_ports_are_on_loopback_and_images_are_pinned():
    found = services()
    ports = [(port["host_ip"], port["published"]) for one in found.values() for port in one.get("ports", ())]
    assert sorted(ports) == [("127.0.0.1", "3000"), ("127.0.0.1", "9090")]
    images = [one["image"] for one in found.values() if "build" not in one]
    images += re.findall(r"^FROM (\S+)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    assert len(images) == 4 and all(re.search(r":v?\d+\.\d+\.\d+", image) for image in images)


@pytest.mark.parametrize(("variables", "user"), [({}, "1000:1000"), ({"TOOLSOAK_USER": "501:20"}, "501:20")])
def test_results_land_on_the_host_in_a_folder_of_the_non_root_user(variables, user):
    found, dockerfile = services(**variables), (ROOT / "Dockerfile").read_text()
    [mount] = found["master"]["volumes"]
    assert (mount["type"], mount["source"]) == ("bind", str(ROOT / "compose-runs"))
    assert mount["target"] == re.findall(r"^WORKDIR (\S+)", dockerfile, re.MULTILINE)[-1] + "/runs"
    assert found["results"]["entrypoint"] == ["chown", user, mount["target"]] and found["results"]["volumes"] == [mount]
    assert found["master"]["depends_on"]["results"]["condition"] == "service_completed_successfully"
    assert {found[name]["user"] for name in ("simulator", "master", "worker")} == {user}
    assert "\nUSER 1000:1000\n" in dockerfile


def test_variables_choose_the_server_and_the_fleet_and_keep_the_key_off_the_command_line():
    found = services(TOOLSOAK_BASE_URL="http://gpu.example:8000/v1", TOOLSOAK_WORKERS="5", TOOLSOAK_API_KEY="sesame")
    master = found["master"]
    assert option(master, "--base-url") == "http://gpu.example:8000/v1"
    assert int(option(master, "--expect-workers")) == found["worker"]["deploy"]["replicas"] == 5
    name = option(master, "--api-key-env")
    assert master["environment"][name] == found["worker"]["environment"][name] == "sesame"
    assert "sesame" not in str(master["command"]) and "--api-key-env" not in services()["master"]["command"]


def test_prometheus_and_grafana_find_what_their_files_name():
    found = services()
    config = yaml.safe_load((GRAFANA / "prometheus/prometheus.yml").read_text())
    targets = {target for job in config["scrape_configs"] for target in job["static_configs"][0]["targets"]}
    assert targets == {f"master:{option(found['master'], '--metrics-port')}"}
    mounts = {
        m["target"]: m["source"] for n in ("grafana", "prometheus") for m in found[n]["volumes"] if m["type"] == "bind"
    }
    assert all(map(os.path.isdir, mounts.values()))
    [provider] = yaml.safe_load((GRAFANA / "provisioning/dashboards/toolsoak.yaml").read_text())["providers"]
    assert os.listdir(mounts[provider["options"]["path"]]) == ["toolsoak.json"]
    assert "prometheus.yml" in os.listdir(mounts["/etc/prometheus"])


def test_the_image_gets_all_that_the_wheel_is_built_from():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needed = ["pyproject.toml", project["project"]["readme"], *project["project"].get("license-files", ())]
    needed += project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    copied = " ".join(re.findall(r"^COPY (?!--)(.*) \S+$", (ROOT / "Dockerfile").read_text(), re.MULTILINE)).split()
    admitted = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    assert {path.partition("/")[0] for path in needed} <= set(copied) == set(admitted)


@pytest.mark.slow
def test_the_command_lines_find_the_planted_fault(tmp_path):
    found = services(TOOLSOAK_OPTIONS="--workload quick --concurrency 1,64 --duration 4s")
    ports = {number: str(cli.free_port()) for number in ("8000", "5557", "9464")}

    def local(words):
        """Only addresses change: containers become loopback, and their ports free ones."""
        hosts = (re.sub(r"(?<![-\w])(simulator|master|0\.0\.0\.0)(?![-\w])", "127.0.0.1", word) for word in words)
        return [re.sub("|".join(ports), lambda match: ports[match[0]], word) for word in hosts]

    with contextlib.ExitStack() as stack:

        def start(name):
            return stack.enter_context(cli.started([*cli.COMMAND, *local(found[name]["command"])], cwd=tmp_path))

        start("simulator")
        check = [cli.COMMAND[0], *local(found["simulator"]["healthcheck"]["test"][2:])]
        cli.wait_for(lambda: subprocess.run(check, capture_output=True).returncode == 0)
        master = start("master")
        workers = [start("worker") for _ in range(found["worker"]["deploy"]["replicas"])]
        assert any(line.startswith("baseline (") for line in master.stdout)
        assert "toolsoak_workers{" in httpx.get(f"http://127.0.0.1:{ports['9464']}/metrics", trust_env=False).text
        output = master.stdout.read()
        assert (master.wait(), [worker.wait(60) for worker in workers]) == (1, [0, 0]), output
    [folder] = (tmp_path / "runs").iterdir()
    assert (folder / "report.html").is_file() and cli.summary(folder)["boundary"] == "generation"
    assert len({row["worker"] for row in cli.rows(folder)}) == 2
