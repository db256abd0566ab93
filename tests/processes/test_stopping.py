import signal

import pytest

from tests.support.waiting import eventually


def test_sigterm_sends_the_deletes_that_are_still_owed(deploy, referee):
    stage = deploy()
    stage.send(*"abcdefg", gate="go")
    worker = stage.start(grace=10)
    eventually(lambda: len(stage.started()) == 7)
    referee.faults({"mode": "error", "action": "Delete", "times": 3}, latency_ms=100)
    stage.open("go")
    eventually(lambda: len(stage.ended()) == 7)

    assert worker.stop() == 0
    assert stage.left() == []


def test_a_message_that_a_stopping_workers_poll_takes_goes_to_the_next_worker_at_once(deploy):
    stage = deploy(visibility=600)
    worker = stage.start(grace=10).ready()
    eventually(lambda: stage.requests("ReceiveMessage") >= 2)
    worker.signal(signal.SIGTERM)
    worker.logged("Stopping")
    stage.send("a")

    assert worker.wait() == 0
    assert (stage.started(), stage.left(), stage.hidden()) == ([], ["a"], 0)
    stage.start()
    eventually(lambda: stage.ended() == ["a"])


@pytest.mark.parametrize(("queue", "number"), [("jobs", signal.SIGTERM), ("jobs.fifo", signal.SIGINT)])
def test_a_stop_hands_back_what_has_not_started_and_finishes_what_has(deploy, queue, number):
    stage = deploy(queue, concurrency=1, visibility=600)
    stage.send("a1", "a2", "a3", "b1", "c1", gate="go")
    worker = stage.start(grace=30)
    eventually(stage.started)
    assert stage.hidden() == 5

    worker.signal(number)
    eventually(lambda: stage.hidden() == 1)
    stage.open("go")
    assert worker.wait() == 0
    assert stage.started() == stage.ended() == ["a1"]
    assert (sorted(stage.left()), stage.hidden()) == (["a2", "a3", "b1", "c1"], 0)


def test_renewals_go_on_while_a_stopping_worker_finishes(deploy):
    stage = deploy("jobs.fifo", concurrency=1, visibility=3)
    stage.send("a", gate="go")
    worker = stage.start(grace=30)
    eventually(stage.started)
    worker.signal(signal.SIGTERM)
    stage.more_requests("ChangeMessageVisibilityBatch", 4)
    stage.open("go")

    assert worker.wait() == 0
    assert stage.left() == []


@pytest.mark.parametrize("style", ["thread", "async", "blocking"])
def test_a_handler_past_the_grace_period_is_left_behind_and_its_message_stays(deploy, style):
    stage = deploy(style=style, visibility=600)
    stage.send("a", gate="never")
    worker = stage.start(grace=1)
    eventually(stage.started)

    assert worker.stop() == 0
    assert "out of grace" in worker.log and "Traceback" not in worker.log
    assert (stage.ended(), stage.left(), stage.hidden(), stage.left(stage.dlq)) == ([], ["a"], 0, [])


@pytest.mark.parametrize("style", ["thread", "blocking"])
def test_a_second_ctrl_c_stops_at_once(deploy, style):
    stage = deploy(style=style)
    stage.send("a", gate="never")
    worker = stage.start(grace=600)
    eventually(stage.started)
    worker.signal(signal.SIGINT)
    worker.logged("Stopping")
    worker.signal(signal.SIGINT)

    assert worker.wait() == 130
    assert "Traceback" not in worker.log
    assert stage.left() == ["a"]


def test_a_worker_stops_although_aws_hangs(deploy, referee):
    stage = deploy()
    stage.send("a", gate="go")
    worker = stage.start(grace=1)
    eventually(stage.started)
    referee.faults({"mode": "hang"})
    stage.open("go")

    assert worker.stop() == 0
    assert "Traceback" not in worker.log
    assert stage.left() == ["a"]


def test_a_worker_stops_while_it_is_still_starting(deploy, referee):
    stage = deploy()
    referee.faults({"mode": "hang"})
    asked = stage.requests("GetQueueUrl")
    worker = stage.start()
    eventually(lambda: stage.requests("GetQueueUrl") > asked)

    assert worker.stop() == 0
    assert "Traceback" not in worker.log


@pytest.mark.parametrize("queue", ["jobs", "jobs.fifo"])
def test_sigkill_loses_nothing(deploy, queue):
    stage = deploy(queue, concurrency=3, visibility=2)
    names = [f"{key}{number}" for number in range(20) for key in "abcde"]
    stage.send(*names[:50])
    stage.send(*names[50:], gate="go")
    worker = stage.start()
    eventually(lambda: set(stage.started()) & set(names[50:]))
    worker.kill()
    assert set(stage.ended()) | set(stage.left()) == set(names)

    stage.open("go")
    stage.start()
    stage.drained()
    assert set(stage.ended()) == set(names)
