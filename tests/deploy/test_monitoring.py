"""The alerts, the dashboard and the scrape settings, judged by Prometheus itself."""

import json
import re
import shutil
import subprocess
import urllib.parse
import urllib.request

import pytest
import yaml

import tfstream
from tests.programs import need, output
from tests.support import REPOSITORY, Daemon, free_port, wait_until

DEPLOY = REPOSITORY / "deploy"
ALERTS = {rule["alert"]: rule for rule in yaml.safe_load((DEPLOY / "alerts.yml").read_text())["groups"][0]["rules"]}


@pytest.fixture(scope="module")
def busy(tmp_path_factory):
    """A daemon that has every kind of metric: a stream, producers, a named reader and an archive."""
    folder = tmp_path_factory.mktemp("busy")
    (folder / "archive").mkdir()
    with Daemon(folder, archive={"url": (folder / "archive").as_uri()}) as daemon:
        with tfstream.Producer(daemon.ingest, "s") as producer:
            producer.send({"x": 1})
        reader = tfstream.Reader(daemon.reader, "s", name="trainer", follow=False)
        reader.commit(next(iter(reader)).position)
        with tfstream.Producer(daemon.ingest, "s", name="done") as producer:
            producer.send({"x": 1})
        with pytest.raises(KeyError), tfstream.Producer(daemon.ingest, "s", name="broken") as producer:
            producer.send({"x": 1})
            raise KeyError
        with tfstream.Producer(daemon.ingest, "s", name="simulator") as producer:
            producer.send({"x": 2})
            producer.flush()
            wait_until(lambda: daemon.metric("tfstream_reader_lag_samples"))  # a scrape waits only briefly for it
            yield daemon


def test_each_alert_fires_when_it_should_and_only_then():
    need("prometheus", "promtool")
    output("promtool", "check", "config", DEPLOY / "prometheus.yml")
    output("promtool", "test", "rules", DEPLOY / "alerts.test.yml")
    tests = yaml.safe_load((DEPLOY / "alerts.test.yml").read_text())["tests"]
    cases = {(case["alertname"], bool(case["exp_alerts"])) for test in tests for case in test["alert_rule_test"]}
    assert cases == {(name, fires) for name in ALERTS for fires in (True, False)}


def test_metrics_follow_the_naming_rules(busy):
    need("prometheus", "promtool")
    output("promtool", "check", "metrics", input=busy.get("/metrics")[1])


def test_the_manual_has_every_alert_and_metric(busy):
    manual = (REPOSITORY / "docs/operations.md").read_text()
    metrics = re.findall(r"(?m)^# TYPE tfstream_(\w+)", busy.get("/metrics")[1])
    assert len(metrics) > 20
    assert [name for name in [*ALERTS, *metrics] if f"`{name}`" not in manual] == []


def test_every_query_runs_and_names_metrics_that_prometheus_has_scraped(busy, tmp_path):
    need("prometheus", "prometheus")
    settings = (DEPLOY / "prometheus.yml").read_text().replace("127.0.0.1:7452", busy.settings["metrics"])
    (tmp_path / "prometheus.yml").write_text(settings.replace("15s", "1s"))
    shutil.copy(DEPLOY / "alerts.yml", tmp_path)
    address = f"127.0.0.1:{free_port()}"
    http = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def query(expression):
        with http.open(f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': expression})}") as answer:
            return json.load(answer)["data"]["result"]

    def scraped_twice():
        try:
            return query("rate(tfstream_samples_total[1m])")
        except OSError:
            return False

    dashboard = json.loads((DEPLOY / "dashboard.json").read_text())
    panels = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    panels = [re.sub(r"\$(instance|stream)", ".+", text).replace("$__rate_interval", "1m") for text in panels]
    alerts = [rule["expr"] for rule in ALERTS.values()]
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    with subprocess.Popen(["prometheus", *flags, "--log.level=warn"], cwd=tmp_path) as prometheus:
        try:
            wait_until(scraped_twice, 120, "two scrapes")
            text = " ".join([*panels, *alerts, *(variable["query"] for variable in dashboard["templating"]["list"])])
            assert [name for name in set(re.findall(r"\b(?:tfstream|process)_\w+", text)) if not query(name)] == []
            assert [panel for panel in panels if not query(panel.removesuffix("> 0"))] == []
            firing = {name for name, rule in ALERTS.items() if query(rule["expr"])}
            up_to_the_machine = {"TfstreamDiskFilling", "TfstreamSlowSyncs", "TfstreamNoSamples"}
            assert firing <= {*up_to_the_machine, "TfstreamProducerSilent"}

            def silent():  # with no time to wait
                return [each["metric"]["producer"] for each in query(silence.replace("> 120", "> 0"))]

            silence = ALERTS["TfstreamProducerSilent"]["expr"]
            wait_until(lambda: silent() == ["broken"])
            with tfstream.Producer(busy.ingest, "s", name="broken") as restarted:
                restarted.send({"x": 1})
                wait_until(lambda: silent() == [])
        finally:
            prometheus.kill()
