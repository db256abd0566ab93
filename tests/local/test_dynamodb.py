from concurrent.futures import ThreadPoolExecutor

import pytest
from botocore.exceptions import ClientError
from moto.dynamodb.models.dynamo_type import Item

NEW = {"ConditionExpression": "attribute_not_exists(pk)"}


@pytest.fixture
def db(aws):
    db = aws.client("dynamodb")
    db.create_table(
        TableName="table",
        KeySchema=[{"AttributeName": "pk", "KeyType": "HASH"}, {"AttributeName": "sk", "KeyType": "RANGE"}],
        AttributeDefinitions=[{"AttributeName": name, "AttributeType": "S"} for name in ("pk", "sk")],
        BillingMode="PAY_PER_REQUEST",
    )
    return db


def key(pk, sk="s"):
    return {"pk": {"S": pk}, "sk": {"S": sk}}


def put(pk, value="v", sk="s", **options):
    return {"Put": {"TableName": "table", "Item": key(pk, sk) | {"v": {"S": value}}, **options}}


def contents(db):
    return {item["pk"]["S"]: item["v"]["S"] for item in db.scan(TableName="table")["Items"]}


def test_a_cancelled_transaction_changes_nothing_and_gives_reasons_by_index(db, refused):
    db.transact_write_items(TransactItems=[put(name) for name in "abcd"])
    change = {"UpdateExpression": "SET v = :v", "ExpressionAttributeValues": {":v": {"S": "changed"}}}
    items = [
        put("a", "changed"),
        {"Update": {"TableName": "table", "Key": key("b"), **change}},
        put("c", **NEW),
        {"Delete": {"TableName": "table", "Key": key("d")}},
        put("e"),
    ]
    with refused("TransactionCanceledException") as caught:
        db.transact_write_items(TransactItems=items)
    codes = [reason["Code"] for reason in caught.value.response["CancellationReasons"]]
    assert codes == ["None", "None", "ConditionalCheckFailed", "None", "None"]
    assert contents(db) == dict.fromkeys("abcd", "v")


def test_a_transaction_copies_only_the_items_it_touches(db, monkeypatch):
    db.transact_write_items(TransactItems=[put(str(n)) for n in range(50)])
    copied = []
    monkeypatch.setattr(Item, "__deepcopy__", lambda item, _: copied.append(item) or item, raising=False)
    db.transact_write_items(TransactItems=[put("7", "changed")])
    assert len(copied) == 1


@pytest.mark.parametrize("transactional", [True, False])
def test_racing_conditional_writes_have_one_winner(db, transactional):
    def claim(n):
        item = put(str(n // 6), str(n), **NEW)
        try:
            db.transact_write_items(TransactItems=[item]) if transactional else db.put_item(**item["Put"])
        except ClientError:
            return None
        return str(n)

    with ThreadPoolExecutor(6) as pool:
        winners = [n for n in pool.map(claim, range(60)) if n]
    assert len(winners) == 10
    assert sorted(winners) == sorted(contents(db).values())


def test_a_transaction_takes_four_megabytes(db, refused):
    items = [put(str(n), "x" * 390_000) for n in range(11)]
    with refused("ValidationException"):
        db.transact_write_items(TransactItems=items)
    assert contents(db) == {}
    db.transact_write_items(TransactItems=items[:10])


def test_a_request_token_makes_a_repeat_succeed_for_ten_minutes(aws, db, refused):
    for _ in range(2):
        db.transact_write_items(TransactItems=[put("a", **NEW)], ClientRequestToken="t")
    with refused("IdempotentParameterMismatchException"):
        db.transact_write_items(TransactItems=[put("b")], ClientRequestToken="t")
    aws.skip(601)
    with refused("TransactionCanceledException"):
        db.transact_write_items(TransactItems=[put("a", **NEW)], ClientRequestToken="t")


def test_a_query_pages_through_its_partition_in_order(db):
    db.transact_write_items(TransactItems=[put(pk, sk=sk) for pk in "ab" for sk in "312"])
    query = {"KeyConditionExpression": "pk = :p", "ExpressionAttributeValues": {":p": {"S": "a"}}, "Limit": 2}
    pages = db.get_paginator("query").paginate(TableName="table", **query)
    assert [item["pk"]["S"] + item["sk"]["S"] for page in pages for item in page["Items"]] == ["a1", "a2", "a3"]
    assert db.scan(TableName="table")["Count"] == 6
