from tests.support.waiting import eventually

MESSAGES = 4000


def test_memory_and_task_counts_level_off(deploy):
    stage = deploy(style="async", retry={"delay": 0})
    stage.start().ready()

    def census_after(first, last):
        for start in range(first, last, 1000):
            stage.send_distinct(range(start, start + 950), quiet=True)
            stage.send_distinct(range(start + 950, start + 1000), quiet=True, fails=1)
        stage.drained()
        stage.more_requests("ReceiveMessage", 3)
        stage.send(f"census-{last}", census=True)
        return eventually(lambda: stage.journal("end", f"census-{last}"))[0]

    warm, after = census_after(0, 1000), census_after(1000, MESSAGES)

    assert after["tasks"] <= warm["tasks"] + 5
    assert after["threads"] <= warm["threads"]
    # Keeping even one object for each message would add that many blocks.
    assert after["blocks"] - warm["blocks"] < MESSAGES - 1000
