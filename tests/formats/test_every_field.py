"""Each kind of record, and the `msgflow` attribute, has a frozen sample in which every field is set."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from msgflow import DynamoStore, wire
from msgflow.core.store import Address, Record
from msgflow.records import formats
from msgflow.schedule.entries import shard_of, shards_of

LINES = Path(__file__).with_name("every-field-1.jsonl").read_text().splitlines()
SAMPLES = {sample["kind"]: sample["data"] for sample in map(json.loads, LINES)}


def read(kind):
    return formats.decode(kind, Record(Address("a", "-"), "r", SAMPLES[kind.__name__]))


@pytest.mark.parametrize("kind", formats._ADAPTERS, ids=lambda kind: kind.__name__)
def test_a_record_is_written_as_it_was_read(kind):
    assert json.loads(formats.encode(read(kind))) == json.loads(SAMPLES[kind.__name__])


def test_the_msgflow_attribute_is_written_as_it_was_read():
    header = wire.read_header({wire.HEADER: wire.text_attribute(SAMPLES["Header"])})
    assert json.loads(wire.header_attribute(header)["StringValue"]) == json.loads(SAMPLES["Header"])


def test_a_keys_shard_never_changes():
    """On DynamoDB an entry looks for the one before it in its own shard, so a change would let it overtake."""
    keys = (None, "order:a", "order:b", "order:c", "order:żółw")
    entries = [replace(read(formats.OutboxEntry), key=key) for key in keys]
    assert [shard_of(entry, shards_of(DynamoStore("table"))) for entry in entries] == [2, 4, 4, 6, 7]
