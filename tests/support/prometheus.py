"""A real Prometheus with the project's own configuration, and the dashboard's queries."""

import contextlib
import json
import shutil
import time
from dataclasses import dataclass

import httpx
import yaml

from .cli import free_port, started, wait_for
from .needs import ROOT, program

GRAFANA = ROOT / "grafana"


def dashboard():
    return json.loads((GRAFANA / "dashboards/toolsoak.json").read_text())


def panels():
    return {panel["title"]: panel for panel in dashboard()["panels"] if panel["type"] != "row"}


@dataclass
class Prometheus:
    url: str

    def get(self, path, **params):
        answer = httpx.get(f"{self.url}/api/v1/{path}", params=params, trust_env=False, timeout=60)
        assert answer.is_success, answer.text
        return answer.json()["data"]

    def now(self, expr):
        """Pairs of labels and a value."""
        return [(one["metric"], float(one["value"][1])) for one in self.get("query", query=expr)["result"]]

    def since(self, start, expr):
        """Pairs of labels and the values of each second."""
        found = self.get("query_range", query=expr, start=start, end=time.time(), step=1)["result"]
        return [(one["metric"], [float(value) for _, value in one["values"]]) for one in found]


@contextlib.contextmanager
def scraping(folder, port, **direct):
    """Scrapes a run on this port, and each of the `direct` jobs at its address. It yields once it has begun to."""
    config = yaml.safe_load(
        (GRAFANA / "prometheus/prometheus.yml").read_text().replace("master:9464", f"127.0.0.1:{port}")
    )
    config["scrape_configs"] += [{"job_name": job, "static_configs": [{"targets": [at]}]} for job, at in direct.items()]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    shutil.copy(GRAFANA / "prometheus/rules.yml", folder)
    address, log = f"127.0.0.1:{free_port()}", folder / "prometheus.log"
    options = [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data"]
    server = Prometheus(f"http://{address}")
    command = [program("prometheus"), *options, f"--web.listen-address={address}"]
    with log.open("w") as out, started(command, stdout=out) as process:

        def ready():
            assert process.poll() is None, log.read_text()
            with contextlib.suppress(httpx.TransportError):
                up = httpx.get(f"{server.url}/-/ready", trust_env=False).is_success
                return up and len(server.now("up")) == len(config["scrape_configs"])

        wait_for(ready)
        yield server
