"""Starts the referee and controls it."""

import json
import os
import subprocess
import sys
import urllib.request
from pathlib import Path

import boto3

SERVER = Path(__file__).parents[1] / "referee" / "server.py"
DUMMY = {
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}


class Referee:
    def __enter__(self):
        self.process = subprocess.Popen([sys.executable, SERVER], stdout=subprocess.PIPE, text=True)
        self.url = self.process.stdout.readline().strip()
        assert self.url.startswith("http://127.0.0.1:")
        self.environ = DUMMY | {"AWS_ENDPOINT_URL": self.url}
        self._clients = {}
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()

    def client(self, service):
        if service not in self._clients:
            session = boto3.Session("testing", "testing", region_name="us-east-1")
            self._clients[service] = session.client(service, endpoint_url=self.url)
        return self._clients[service]

    def control(self, action, **body):
        request = urllib.request.Request(self.url, json.dumps(body).encode(), {"X-Amz-Target": f"Referee.{action}"})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30) as reply:
            return json.load(reply)

    def faults(self, *faults, latency_ms=0, seed=0):
        self.control("Configure", faults=faults, latency_ms=latency_ms, seed=seed)

    def skip(self, seconds):
        self.control("Skip", seconds=seconds)

    def peek(self, queue):
        return self.control("Peek", queue=queue)["Messages"]

    def stats(self):
        return self.control("Stats")
