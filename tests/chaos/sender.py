"""The campaign's producer. It speaks HTTP itself, which costs far less CPU than an SDK."""

import http.client
import json
from collections import defaultdict


class Sender:
    def __init__(self, url):
        self._connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=2)
        self.sent = 0

    def send(self, items):
        """Returns once all are confirmed. A batch has one message of a key at most, so a failure cannot reorder."""
        batches = defaultdict(dict)
        for item in items:
            batch = batches[item.queue]
            if len(batch) == 10 or item.key in batch:
                self._confirm(item.queue, batch)
            self.sent += 1
            batch[item.key] = item.entry(self.sent)
        for queue, batch in batches.items():
            self._confirm(queue, batch)

    def _confirm(self, queue, batch):
        for _ in range(200):
            done = {entry["Id"] for entry in self._call({"QueueUrl": queue, "Entries": list(batch.values())})}
            for key in [key for key, entry in batch.items() if entry["Id"] in done]:
                del batch[key]
            if not batch:
                return
        raise RuntimeError(f"The referee keeps refusing a batch for {queue}.")

    def _call(self, request):
        try:
            self._connection.request("POST", "/", json.dumps(request), {"X-Amz-Target": "AmazonSQS.SendMessageBatch"})
            return json.load(self._connection.getresponse()).get("Successful", ())
        except (OSError, http.client.HTTPException):
            self._connection.close()
            return ()
