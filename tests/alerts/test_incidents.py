"""One incident pages once: timelines of alerts go in, and what each kind of receiver gets comes out."""

import json
import time
from pathlib import Path

import httpx
import msgspec
import pytest
import yaml
from msgspec.structs import replace

from calmon.alerts.sender import OutboxSender
from calmon.schemas.alerts import Alert, Matcher
from calmon.schemas.times import iso
from calmon.storage import outbox
from tests.support.processes import Process, eventually, free_port, need
from tests.support.receivers import Hook, PagerDuty, Slack
from tests.support.traffic import HOUR, START

PAGES = ("ece_high", "overconfidence", "retrain_needed")
JAPANESE = {"language": "ja"}


class OnCall:
    """An alert store whose rules are scripted, with the messages delivered after each evaluation."""

    def __init__(self, monitor, now=START):
        self.monitor = monitor
        self.now = now

    @property
    def store(self):
        return self.monitor.service.alert_store

    def alert(self, rule, segment=None, model="m"):
        return Alert(
            rule=rule,
            model_version=model,
            segment=segment or {},
            state="firing",
            severity="page" if rule in PAGES else "ticket",
            since=iso(self.now),
            fired_at=iso(self.now),
            summary=f"Found by {rule}.",
        )

    def evaluate(self, fire=(), resolve=(), hours=0.1):
        """Each of `fire` and `resolve` is a rule's name, or the arguments of `alert`."""
        self.now += hours * HOUR
        # As the rules do, it makes each alert afresh.
        alerts = {key: replace(alert, incident_id=None, paged=False) for key, alert in self.store.alerts.items()}
        changes = [self._named(name) for name in fire]
        changes += [replace(alerts[self._named(name).key], state="resolved", since=iso(self.now)) for name in resolve]
        alerts |= {alert.key: alert for alert in changes}
        self.store.record(alerts, changes, self.monitor.config, self.now)
        database = self.monitor.pipeline.database
        for name in self.monitor.config.receivers:
            sender = OutboxSender(name, database, self.store)
            while outbox.oldest(database, name):
                self.now += sender.step(self.monitor.config, self.now)
            assert not sender.refused

    def _named(self, name):
        return self.alert(name) if isinstance(name, str) else self.alert(*name)

    def paged(self):
        return [event.rule for event in self.store.events() if event.paged]


@pytest.fixture
def pagerduty(monkeypatch):
    monkeypatch.setenv("KEY", "k" * 32)
    with PagerDuty() as service:
        service.config = (
            f'receivers.pd = {{type = "pagerduty", routing_key = {{env = "KEY"}}, url = "{service.url}"}}\n'
        )
        yield service


def opened(pagerduty):
    """The rule that each PagerDuty alert was opened with."""
    first = {}
    for event in pagerduty.received:
        first.setdefault(event["dedup_key"], event)
    return [event["payload"]["class"] for event in first.values()]


def test_a_drift_pages_once_and_resolves_with_its_last_page(rig, pagerduty, hook):
    on_call = OnCall(rig(pagerduty.config + f'receivers.hook = {{type = "webhook", url = "{hook.url}"}}'))
    on_call.evaluate(["confidence_shift"])
    on_call.evaluate(["overconfidence"])
    on_call.monitor.restart()
    on_call.evaluate(["ece_high", "ece_drift"])
    findings = pagerduty.received[-1]["payload"]["custom_details"]["findings"]
    assert [line.partition(":")[0] for line in findings] == ["ece_high", "confidence_shift", "ece_drift"]
    on_call.evaluate(resolve=["overconfidence"])
    assert len(pagerduty.open) == 1
    on_call.evaluate(resolve=["ece_high"])
    assert opened(pagerduty) == on_call.paged() == ["overconfidence"]
    assert not pagerduty.open
    events = on_call.store.events()
    assert len({event.incident_id for event in events}) == 1
    assert [(m["rule"], m["state"], m["severity"], m["incident_id"], m["paged"]) for m in hook.received] == [
        (event.rule, event.state, event.severity, event.incident_id, event.paged) for event in events
    ]
    assert hook.received[0].keys() == {"type", "key", *Alert.__struct_fields__}


def test_an_old_ticket_does_not_swallow_a_new_page(rig, pagerduty):
    on_call = OnCall(rig(pagerduty.config))
    on_call.evaluate(["class_mix_shift", "ece_high"])
    on_call.evaluate(resolve=["ece_high"])
    on_call.evaluate(["ece_high"], hours=300)
    assert opened(pagerduty) == on_call.paged() == ["ece_high", "ece_high"]
    assert len({event.incident_id for event in on_call.store.events() if event.paged}) == 2


def test_a_segment_hides_no_fault_of_the_whole_model(rig, pagerduty):
    on_call = OnCall(rig(pagerduty.config))
    on_call.evaluate([("ece_high", JAPANESE)])
    on_call.evaluate([("ece_high", {"language": "ko"})])
    on_call.evaluate(["ece_high"], resolve=[("ece_high", JAPANESE), ("ece_high", {"language": "ko"})])
    assert len(opened(pagerduty)) == 2
    # What is left of the fault keeps the page open, and the whole model can still page past it.
    on_call.evaluate([("ece_high", JAPANESE)], resolve=["ece_high"])
    assert (len(opened(pagerduty)), len(pagerduty.open)) == (2, 1)
    on_call.evaluate(["overconfidence"])
    assert opened(pagerduty) == on_call.paged() == ["ece_high", "ece_high", "overconfidence"]


def test_models_and_the_monitors_own_faults_are_apart(rig, pagerduty):
    on_call = OnCall(rig(pagerduty.config))
    on_call.evaluate([("ece_high", None, "a"), ("ece_high", None, "b")])
    on_call.evaluate([("bad_records", None, ""), ("offsets_lost", None, "")])
    assert len(pagerduty.open) == 2
    assert len({event.incident_id for event in on_call.store.events()}) == 4


def test_tickets_share_one_ticket_and_outlive_the_page(rig, pagerduty):
    on_call = OnCall(rig(pagerduty.config + 'routes = [{receivers = ["pd"]}]'))
    on_call.evaluate(["ece_high"])
    on_call.evaluate(["ece_drift"])
    assert [event["payload"]["severity"] for event in pagerduty.received] == ["critical", "critical"]
    on_call.evaluate(resolve=["ece_high"])
    on_call.evaluate(["margin_shift"])
    on_call.evaluate(resolve=["ece_drift"])
    assert (opened(pagerduty), len(pagerduty.open)) == (["ece_high", "ece_drift"], 1)
    on_call.evaluate(["overconfidence"])
    on_call.evaluate(resolve=["overconfidence", "margin_shift"])
    assert (opened(pagerduty)[2:], len(pagerduty.open)) == (["overconfidence"], 0)


def test_a_receiver_of_only_a_later_rule_hears_of_it(rig, pagerduty, hook):
    routes = 'routes = [{rules = ["retrain_needed"], receivers = ["ci"]}, {rules = ["ece_high"], receivers = ["pd"]}]\n'
    on_call = OnCall(rig(routes + pagerduty.config + f'receivers.ci = {{type = "webhook", url = "{hook.url}"}}'))
    on_call.monitor.config.receivers["pd"].catch_all = False
    on_call.monitor.config.receivers["ci"].catch_all = False
    for rule in ("overconfidence", "ece_high", "retrain_needed"):
        on_call.evaluate([rule])
    assert opened(pagerduty) == ["ece_high"]
    assert [message["rule"] for message in hook.received] == ["retrain_needed"]
    on_call.evaluate(resolve=["ece_high"])
    assert not pagerduty.open


def test_a_page_that_was_silenced_from_its_start_covers_nothing(rig, pagerduty):
    on_call = OnCall(rig(pagerduty.config))
    on_call.store.add_silence(Matcher(rules=["overconfidence"]), 2 * HOUR, "", START)
    on_call.evaluate(["overconfidence"])
    on_call.evaluate(["ece_high"])
    on_call.store.add_silence(Matcher(rules=["ece_high"]), 100 * HOUR, "", START)
    on_call.evaluate(["retrain_needed"])
    on_call.evaluate(hours=2)
    assert opened(pagerduty) == on_call.paged() == ["ece_high"]


def test_slack_gets_one_page_short_updates_and_one_repeat(rig, hook, monkeypatch):
    with Slack() as slack:
        monkeypatch.setenv("URL", slack.url)
        chat = 'receivers.chat = {type = "slack", url = {env = "URL"}}\n'
        on_call = OnCall(rig(chat + f'receivers.hook = {{type = "webhook", url = "{hook.url}"}}'))
        on_call.evaluate(["overconfidence"])
        on_call.evaluate(["ece_high", *(("ece_drift", {"title": "<&" * 99 + str(i)}) for i in range(9))])
        on_call.evaluate(hours=4.1)
        on_call.evaluate(resolve=["overconfidence"])
    texts = [message["text"] for message in slack.received]
    assert [text.split()[0] for text in texts] == ["[firing]", "[update]", "[firing]"]
    assert "Found by ece_high." in texts[1]
    assert "Also firing: ece_high" in texts[2]
    assert [message["paged"] for message in hook.about("overconfidence")] == [True, False]


def test_pages_that_release_0_1_0_sent_still_resolve(rig, pagerduty):
    on_call = OnCall(rig(pagerduty.config))
    old = [on_call.alert("overconfidence"), on_call.alert("ece_high")]
    stored = {"alerts": {}, "notified": {}}
    for alert in old:
        fields = msgspec.to_builtins(alert)
        del fields["incident_id"], fields["paged"]
        stored["alerts"][alert.key] = fields
        stored["notified"][alert.key] = {"pd": START}
        pagerduty.open.add(("k" * 32, f"calmon-{alert.key}-{alert.fired_at}"))
    with on_call.monitor.pipeline.database.write() as transaction:
        transaction.run("INSERT INTO documents VALUES ('alerts', $1)", json.dumps(stored))
    on_call.monitor.restart()
    on_call.evaluate()
    assert not pagerduty.received
    on_call.evaluate(["retrain_needed"])
    assert (len(pagerduty.open), on_call.paged()) == (2, [])
    on_call.evaluate(resolve=["overconfidence", "ece_high", "retrain_needed"])
    assert not pagerduty.open


def test_alertmanager_makes_one_page_and_one_ticket_with_the_shipped_config(rig, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    config = yaml.safe_load((Path(__file__).parents[2] / "deploy" / "alertmanager.yml").read_text())
    config["route"] |= {"group_wait": "0s", "group_interval": "1s"}
    command = [
        need("prometheus-alertmanager", "alertmanager"),
        f"--config.file={tmp_path}/alertmanager.yml",
        f"--storage.path={tmp_path}/data",
        f"--web.listen-address={address}",
        "--cluster.listen-address=",
    ]
    with Hook() as hook:
        for receiver in config["receivers"]:
            receiver["webhook_configs"] = [{"url": hook.url}]
        (tmp_path / "alertmanager.yml").write_text(yaml.dump(config))
        with Process(command, tmp_path / "alertmanager.log", {}):
            eventually(lambda: httpx.get(f"http://{address}/-/ready").is_success)
            monitor = rig(f'receivers.am = {{type = "alertmanager", url = "http://{address}"}}')
            on_call = OnCall(monitor, time.time() - 10)
            for rule in ("confidence_shift", "overconfidence", "ece_drift", "ece_high"):
                on_call.evaluate([rule], hours=0)
            eventually(
                lambda: len({message["receiver"] for message in hook.received if len(message["alerts"]) == 2}) == 2
            )
    # Alertmanager derives PagerDuty's dedup_key from the group's key.
    groups = {(message["receiver"], message["groupKey"]) for message in hook.received}
    assert sorted(receiver for receiver, _ in groups) == ["pages", "tickets"]
