"""How records lie in a DynamoDB table.

A record is one item, its head. Data that does not fit goes on in chunks, which have a partition of their own, so
that a scan never meets them. The head's digest tells whether chunks that were read later still belong to it.
"""

import hashlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

from msgflow.core.store import Address, Record, Write
from msgflow.stores.records import FORMAT, check_format

Json = dict[str, Any]

PIECE_BYTES = 380_000  # This leaves room for the keys within an item's 400 KB.
_RENEWAL_GROWTH = 4096
_CHUNK_GRACE = 30 * 86_400  # TTL deletes in no order, and a head must not outlive its chunks.


def key_of(address: Address) -> Json:
    return {"pk": {"S": address.partition}, "sk": {"S": address.sort}}


def chunk_keys(head: Json) -> list[Json]:
    count = int(head["chunks"]["N"]) if "chunks" in head else 0
    return [_chunk_key(_address_of(head), number) for number in range(1, count + 1)]


def to_record(head: Json, chunks: Sequence[Json | None]) -> Record | None:
    """None if the chunks are not this head's."""
    check_format(int(head["format"]["N"]))
    data = "".join(item["data"]["S"] for item in (head, *chunks) if item)
    if chunks and _digest(data) != head["digest"]["S"]:
        return None
    expires = float(head["expires_exactly"]["N"]) if "expires_exactly" in head else None
    return Record(_address_of(head), head["revision"]["S"], data, expires)


def to_actions(table: str, write: Write) -> list[Json]:
    """TransactWriteItems entries. The first is the head's, and carries the condition."""
    items = _to_items(write.new) if write.new else []
    condition: Json = {} if write.overwrites else {"ConditionExpression": "attribute_not_exists(pk)"}
    stored = 0
    if write.old:
        condition = {
            "ConditionExpression": "#revision = :revision",
            "ExpressionAttributeNames": {"#revision": "revision"},
            "ExpressionAttributeValues": {":revision": {"S": write.old.revision}},
        }
        # A renewal since `old` was read may have tipped the record into one more chunk.
        stored = len(list(_split(write.old.data + " " * _RENEWAL_GROWTH)))
    head = (
        {"Put": {"Item": items[0], **condition}} if items else {"Delete": {"Key": key_of(write.address), **condition}}
    )
    actions = [
        head,
        *({"Put": {"Item": item}} for item in items[1:]),
        *({"Delete": {"Key": _chunk_key(write.address, number)}} for number in range(len(items) or 1, stored)),
    ]
    return [{verb: {"TableName": table, **body}} for action in actions for verb, body in action.items()]


def _to_items(record: Record) -> list[Json]:
    first, *rest = _split(record.data)
    head = key_of(record.address) | {
        "format": {"N": str(FORMAT)},
        "revision": {"S": record.revision},
        "data": {"S": first},
    }
    chunks = [_chunk_key(record.address, number) | {"data": {"S": piece}} for number, piece in enumerate(rest, 1)]
    if chunks:
        head |= {"chunks": {"N": str(len(chunks))}, "digest": {"S": _digest(record.data)}}
    if record.expires is not None:
        whole_seconds = math.ceil(record.expires)
        head |= {"expires": {"N": str(whole_seconds)}, "expires_exactly": {"N": repr(record.expires)}}
        for chunk in chunks:
            chunk["expires"] = {"N": str(whole_seconds + _CHUNK_GRACE)}
    return [head, *chunks]


def _split(data: str) -> Iterator[str]:
    encoded, start = data.encode(), 0
    while len(encoded) - start > PIECE_BYTES:
        # A character that the cut would halve is left to the next piece.
        piece = encoded[start : start + PIECE_BYTES].decode(errors="ignore")
        yield piece
        start += len(piece.encode())
    yield encoded[start:].decode()


def _chunk_key(address: Address, number: int) -> Json:
    return key_of(Address(f"{address.partition}\t{address.sort}", str(number)))


def _address_of(head: Json) -> Address:
    return Address(head["pk"]["S"], head["sk"]["S"])


def _digest(data: str) -> str:
    return hashlib.sha256(data.encode()).hexdigest()
