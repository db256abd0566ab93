import json
import os
import shutil
import subprocess
import sys
from functools import partial

import psycopg
import pytest

from tests.support.workers import WorkerProcess
from tests.upgrades import ledger
from tests.upgrades.releases import install

_TROUBLE = ("is paused, and no attempt is spent", "could not be processed", "bug")


class Deployment:
    """The ledger's queues and database, with the workers and commands of any release."""

    def __init__(self, folder, referee, url, database):
        self._folder, self._referee, self._database = folder, referee, database
        self._variables = os.environ | {"LEDGER_URL": url, "LEDGER_MENDED": str(folder / "mended")}
        self.app = ledger.build(url, "-")
        self.workers = []
        database.execute("CREATE TABLE entries (serial bigserial, key text, number int, process int)")

    def start(self, release):
        def popen(*, cwd, **streams):
            return self._launch(subprocess.Popen, release, "-m", "msgflow", "run", "ledger:app", "--grace", "2")(
                **streams
            )

        self.workers.append(WorkerProcess(popen, self._folder / f"worker-{len(self.workers)}.log"))
        return self.workers[-1]

    def cli(self, release, *arguments, stdin=""):
        return self.python(release, "-m", "msgflow", *arguments, stdin=stdin)

    def python(self, release, *arguments, stdin=""):
        result = self._launch(subprocess.run, release, *arguments)(input=stdin, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def mend(self):
        (self._folder / "mended").touch()

    def depth(self, queue):
        return self._referee.stats()["depth"][queue]

    def entered(self, key):
        return [
            n for (n,) in self._database.execute("SELECT number FROM entries WHERE key = %s ORDER BY serial", [key])
        ]

    def entered_by(self):
        return {process for (process,) in self._database.execute("SELECT DISTINCT process FROM entries")}

    def seen(self, key):
        return self.app.load(ledger.Seen, "stock", key) or ledger.Seen()

    def echoed(self):
        """The numbers that have been published onward, by key."""
        numbers = {}
        for echo in (json.loads(message["Body"]) for message in self._referee.peek("echoes.fifo")):
            numbers.setdefault(echo["key"], []).append(echo["number"])
        return numbers

    def _launch(self, how, release, *arguments):
        if not (folder := self._folder / release).exists():
            install(release, folder)
            shutil.copy(ledger.__file__, folder)
        return partial(how, [sys.executable, *arguments], cwd=folder, env=self._variables)


@pytest.fixture
def deployment(tmp_path, referee, postgres_url):
    with psycopg.connect(postgres_url, autocommit=True) as database:
        yield (deployment := Deployment(tmp_path, referee, postgres_url, database))
    for worker in deployment.workers:
        worker.kill()
    for worker in deployment.workers:
        assert not any(words in worker.log for words in _TROUBLE), worker.log
