"""The files in `deploy/` are valid, and fit the server."""

import contextlib
import json
import re
import shlex
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import yaml

from relight.cli import build_parser
from relight.cli.serve import read_command
from relight.server.access import PROBES
from tests.support.faults import Hook, hit, pid_of
from tests.support.processes import Program, Server, wait_until

DEPLOY = Path(__file__).parents[1] / "deploy"
DOCKERFILE, UNIT = ((DEPLOY / name).read_text() for name in ("Dockerfile", "relight.service"))
SERVICE, STATEFUL_SET = yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())
EXIT_SECONDS = 35  # after the last request; a collector of traces that does not answer takes 30 of them
C = "/v1/completions"


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")


def setting(text, name):
    [value] = re.findall(rf"^{name}[ =](.*)", text, re.M)
    return value


def server_options(words):
    command = read_command(build_parser().parse_args(words))
    assert command.notices == []
    return command.server


def test_the_pod_fits_the_image_and_the_server():
    pod = STATEFUL_SET["spec"]["template"]["spec"]
    [container] = pod["containers"]
    options = server_options(json.loads(setting(DOCKERFILE, "ENTRYPOINT"))[1:] + container["args"])
    [port] = container["ports"]
    assert (options.host, options.port) == ("0.0.0.0", port["containerPort"])
    for kind in "startup", "readiness", "liveness":
        assert container[f"{kind}Probe"]["httpGet"] in [{"path": path, "port": port["name"]} for path in PROBES]
    pause = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pod["terminationGracePeriodSeconds"] >= pause + options.shutdown_timeout + EXIT_SECONDS
    mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
    [claim] = STATEFUL_SET["spec"]["volumeClaimTemplates"]
    assert mounts[claim["metadata"]["name"]] == setting(DOCKERFILE, "ENV HOME") == str(Path(options.state_dir).parent)
    assert pod["securityContext"]["runAsUser"] == int(setting(DOCKERFILE, "USER"))
    assert SERVICE["spec"]["selector"] == STATEFUL_SET["spec"]["template"]["metadata"]["labels"]


def test_the_unit_fits_the_server(tmp_path):
    (tmp_path / "config.yaml").write_text("model: a/model")
    options = server_options(shlex.split(setting(UNIT, "ExecStart").replace("/etc/relight", str(tmp_path)))[1:])
    assert int(setting(UNIT, "TimeoutStopSec")) >= options.shutdown_timeout + EXIT_SECONDS
    assert Path(options.state_dir).parent == Path("/var/lib", setting(UNIT, "StateDirectory"))


@pytest.mark.slow
@pytest.mark.parametrize("version", ["1.28", "1.37"])
def test_the_manifest_follows_the_schema_of_kubernetes(version):
    kubernetes_validate = pytest.importorskip("kubernetes_validate")
    for each in SERVICE, STATEFUL_SET:
        kubernetes_validate.validate(each, version, strict=True)
        with pytest.raises(kubernetes_validate.ValidationError):
            kubernetes_validate.validate(each | {"spec": each["spec"] | {"misspelt": 1}}, version, strict=True)


@needs("systemd-analyze")
def test_systemd_accepts_the_unit(tmp_path):
    (unit := tmp_path / "relight.service").write_text(UNIT.replace("/opt/relight/bin/relight", sys.executable))
    verdict = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert verdict.returncode == 0, verdict.stderr
    assert "relight.service" not in verdict.stderr  # An unknown key is only a warning.


@contextlib.contextmanager
def prometheus(server, folder):
    """Run a Prometheus that scrapes `server`, and give a function that queries it.

    It loads the rules as they are, and a copy of them that fires with no delay.
    """
    (folder / "alerts.yaml").write_text(re.sub(r"\bfor: \w+", "for: 0s", (DEPLOY / "alerts.yaml").read_text()))
    job = {"job_name": "relight", "static_configs": [{"targets": [server.url.removeprefix("http://")]}]}
    intervals = {"scrape_interval": "250ms", "evaluation_interval": "250ms"}
    config = {"global": intervals, "rule_files": ["alerts.yaml", str(DEPLOY / "alerts.yaml")], "scrape_configs": [job]}
    (folder / "prometheus.yml").write_text(json.dumps(config))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    flags = "--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"
    with (
        Program(["prometheus", *flags], cwd=folder) as program,
        httpx.Client(base_url=f"http://{address}", timeout=60, trust_env=False) as http,
    ):

        def query(expression):
            reply = http.post("/api/v1/query", data={"query": expression}).json()
            assert reply["status"] == "success", (expression, reply)
            return [each for each in reply["data"]["result"] if each["value"][1] != "NaN"]

        wait_until(lambda: "ready to receive web requests" in program.log or program.process.poll() is not None)
        assert program.process.poll() is None, program.log
        wait_until(lambda: query("count_over_time(relight:ready[1m]) > 2"))
        yield query
        rules = [rule for group in http.get("/api/v1/rules").json()["data"]["groups"] for rule in group["rules"]]
        assert {rule["health"] for rule in rules} == {"ok"}
        assert not [rule for rule in rules if "error expanding" in str(rule["alerts"])]


@pytest.mark.slow
@needs("prometheus")
def test_every_panel_has_data_and_every_alert_fires_for_its_cause(tiny, tmp_path):
    hook = Hook(tmp_path)
    flags = "--kv-cache-tokens=4K", "--max-num-queued-reqs=1", "--speculative-model=[ngram]"
    with Server(tiny, *flags, env=hook.env) as server, prometheus(server, tmp_path) as query:

        def firing():
            return {each["metric"]["alertname"] for each in query('ALERTS{alertstate="firing"}')}

        def wait_for(*names):
            wait_until(lambda: firing() >= {f"Relight{name}" for name in names})
            seen.update(f"Relight{name}" for name in names)

        seen = set()
        pid_of(server, "standby")
        for _ in range(5):  # A rate needs two samples of a series.
            server.complete([5, 6, 7] * 20, max_tokens=200, temperature=0, ignore_eos=True)
            count = query("count_over_time(up[1h])")[0]["value"][1]
            wait_until(lambda count=count: query(f"count_over_time(up[1h]) > {count}"))
        wait_until(lambda: not firing())

        panels = json.loads((DEPLOY / "dashboard.json").read_text())["panels"]
        for expression in (target["expr"] for panel in panels for target in panel["targets"]):
            assert query(re.sub(r"\$__(rate_interval|range)", "5m", expression).replace("$instance", ".+")), expression

        hook.arm("disarm(); time.sleep(11)")
        with ThreadPoolExecutor() as pool:
            slow = pool.submit(server.complete, max_tokens=1)
            wait_until(lambda: server.http.get("/load").json()["server_load"])
            assert server.http.post(C, json={"prompt": "a"}).status_code == 503
            slow.result()
        wait_for("RefusesRequests", "FirstTokensAreSlow")
        assert firing() == seen

        hit(server, "keeper")
        wait_for("HasNoEngine")
        pid_of(server, "engine")
        hit(server, "standby")
        wait_for("HasNoStandby")
        assert "RelightKeepsLosingEngines" not in firing()

        hook.arm("os.abort()")
        assert server.http.post(C, json={"prompt": "a"}).status_code == 500
        wait_for("QuarantinedARequest", "RequestsFail", "KeepsLosingEngines")

        server.process.terminate()
        wait_for("IsDown")
        assert seen == set(re.findall(r"alert: (\w+)", (DEPLOY / "alerts.yaml").read_text()))
