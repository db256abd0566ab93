"""Times `dlq summary` and `dlq redrive` on the referee: `python -m tests.ops.measure_redrive [COUNT]`. Linux only."""

import json
import os
import subprocess
import sys
import time

from tests.cli.support import Queues
from tests.support.referee import Referee


def measure(referee, label, *arguments):
    environ = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "MSGFLOW_"))}
    began = time.monotonic()
    child = subprocess.Popen(
        [sys.executable, "-m", "msgflow", "dlq", *arguments], env=environ | referee.environ, stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0
    wall, cpu = time.monotonic() - began, usage.ru_utime + usage.ru_stime
    print(f"{label:<36}{wall:6.1f} s, {cpu:5.1f} s of CPU, {usage.ru_maxrss / 1024:4.0f} MB", flush=True)


def main(count):
    for name in ("work", "work.fifo"):
        with Referee() as referee:
            queues = Queues(referee, name)
            body = json.dumps({"filler": "x" * 500})
            for start in range(0, count, 100):
                numbers = range(start, min(count, start + 100))
                queues.bury(
                    *(queues.letter(str(n), key=f"order:{n // 4}", body=body, traceback="x" * 1500) for n in numbers)
                )
            measure(referee, f"summary {name}", "summary", name)
            measure(referee, f"redrive {name}", "redrive", name, "--yes")
            assert referee.stats()["depth"] == {name: count, queues.dlq: 0}


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 40_000)
