"""run, dev, and the commands that need a worker to show their effect."""

import json
import os
import re
import signal
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest

from msgflow.worker.monitor import monitor
from tests.cli.support import ROOT, Queues, msgflow, objects, started
from tests.support.waiting import eventually

APPS = "tests.cli.apps"


def get(url):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=10) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def publish(target, *events):
    lines = "\n".join(json.dumps({"counter": "a", **event}) for event in events)
    return objects(msgflow("publish", target, "--type", "Counted", "--key", "counter:a", "--json", input=lines))


@contextmanager
def worker(app):
    msgflow("infra", "apply", f"{APPS}:{app}", "--yes")
    with started("run", f"{APPS}:{app}", stderr=subprocess.DEVNULL) as process:
        yield process


def test_run_serves_health_and_metrics_on_loopback_and_logs_json(referee):
    msgflow("infra", "apply", f"{APPS}:producer", f"{APPS}:printer", "--yes")
    with started("run", f"{APPS}:printer", "--port", 0, "--grace", 2, "--json") as process:
        url = re.search(r"http://127\.0\.0\.1:\d+", json.loads(process.stderr.readline())["message"])[0]
        eventually(lambda: get(f"{url}/healthz") == (200, "ok\n"))
        broken, _ = publish("events.fifo", {"version": 1, "broken": True}, {"version": 2})
        assert process.stdout.readline() == "ran a 2\n"
        eventually(lambda: "messaging_client_consumed_messages_total{" in get(f"{url}/metrics")[1])
        page = get(f"{url}/metrics")[1]
        assert "counter:a" not in page
        documented = re.findall(r"^\| `(\w+_\w+)` \|", (ROOT / "docs/monitoring.md").read_text(), re.MULTILINE)
        of_unused_features = re.compile("msgflow_(batch|paused|rate|held|kafka|unsent|timer)")
        expected = [name for name in documented if not of_unused_features.match(name)]
        assert expected and [name for name in expected if f"# TYPE {name} " not in page] == []
        referee.faults({"mode": "expired", "action": "Receive"})
        eventually(lambda: get(f"{url}/healthz")[0] == 503)
        referee.faults()
        process.terminate()
        log = [json.loads(line) for line in process.stderr]
        assert process.wait() == 0
    record = next(record for record in log if record.get("id") == broken["id"])
    assert (record["type"], record["key"], record["attempt"]) == ("Counted", "counter:a", 1)


def test_health_works_without_the_metrics_extra():
    problems = ["Polling has stalled."]
    with monitor("127.0.0.1", 0, lambda: problems, None) as url:
        assert get(f"{url}/healthz") == (503, "Polling has stalled.\n")
        problems.clear()
        assert get(f"{url}/healthz?probe=1") == (200, "ok\n")
        assert get(f"{url}/metrics")[0] == 501 and "extra" in get(f"{url}/metrics")[1]
        assert get(url)[0] == 404


def test_a_taken_port_and_a_missing_queue_are_one_sentence_each(referee):
    for options, says in (
        (["--port", referee.url.rpartition(":")[2]], "Choose another --port"),
        ([], "does not exist"),
    ):
        with started("run", f"{APPS}:printer", *options) as process:
            [line] = process.stderr.read().splitlines()
            assert says in line and process.wait() == 1


def test_dev_prints_a_publish_command_that_works_and_calls_no_other_aws(referee, tmp_path):
    source = (ROOT / "tests/cli/apps.py").read_text()
    (tmp_path / "mine.py").write_text(f"import boto3\nboto3.client('sqs').list_queues()\n{source}")
    options = ("--endpoint-url", referee.url, "--profile", "absent")
    only_here = os.environ | {"MSGFLOW_PREFIX": "mine-"}
    with started("dev", "mine:printer", *options, cwd=tmp_path, env=only_here) as process:
        script = "".join(process.stdout.readline() for _ in range(5)).split("\n", 2)[2]
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        subprocess.run(["sh", "-ec", script], env=os.environ | {"PATH": path}, check=True)
        assert process.stdout.readline() == "ran 1 1\n"
        process.send_signal(signal.SIGINT)
        assert process.wait() == 0
    assert referee.stats()["requests"] == {}


@pytest.mark.slow
def test_a_held_key_shows_in_status_and_held_list_and_skip_frees_it(aws):
    app = f"{APPS}:ordered"
    with worker("ordered") as process:
        assert "Nothing is held" in msgflow("held", "list", app).stdout
        publish("ordered", {"version": 2}, {"version": 3})
        aws.wait_until(lambda: not aws.peek("ordered"), timeout=60)
        [waiting] = objects(msgflow("held", "list", app, "--json"))
        assert (waiting["key"], waiting["held"], waiting["waits_for"]) == ("counter:a", {"ordered": 2}, "version 1")
        assert objects(msgflow("status", app, "--json"))[0]["held"] == 2
        assert "version 1" in msgflow("held", "skip", app, "counter:a", code=2).stderr
        assert "Nothing is held for" in msgflow("held", "skip", app, "counter:b", "--yes", code=1).stderr
        assert "Gave up on version 1" in msgflow("held", "skip", app, "counter:a", "--yes").stdout
        assert [process.stdout.readline() for _ in range(2)] == ["ran a 2\n", "ran a 3\n"]


@pytest.mark.slow
def test_discarding_a_blocking_dead_letter_lets_its_key_carry_on(aws):
    with worker("blocking") as process:
        broken, _ = publish("blocking.fifo", {"version": 1, "broken": True}, {"version": 2})
        aws.wait_until(lambda: not aws.peek("blocking.fifo"), timeout=60)
        assert f"dead letter {broken['id']}" in msgflow("held", "list", f"{APPS}:blocking").stdout
        msgflow("dlq", "discard", "blocking.fifo", "--yes")
        assert process.stdout.readline() == "ran a 2\n"


def test_status_counts_each_state(referee):
    queues = Queues(referee)
    queues.bury(*(queues.letter(str(n)) for n in range(4)))
    for delay in (0, 0, 0, 0, 60, 60):
        queues.sqs.send_message(QueueUrl=queues.url, MessageBody="{}", DelaySeconds=delay)
    queues.sqs.receive_message(QueueUrl=queues.url)
    work = {"queue": "work", "app": None, "backlog": 3, "in_flight": 1, "delayed": 2, "dead": 4}
    work |= dict.fromkeys(["held", "unsent", "unsent_age", "unsent_error", "paused", "rate", "rate_per", "timers"])
    work |= {"more_timers": False}
    assert objects(msgflow("status", queues.url, "--json")) == [work]
    rows = [line.split() for line in msgflow("status", "work", queues.dlq_arn).stdout.splitlines()]
    assert rows[1:] == [["work", "3", "1", "2", "4", "-"], ["work-dlq", "4", "0", "0", "-", "-"]]
    with started("status", "work", "--watch", "--json") as process:
        assert json.loads(process.stdout.readline()) == work
        referee.skip(100)
        eventually(lambda: json.loads(process.stdout.readline())["backlog"] == 6)
