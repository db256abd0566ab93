import pytest
from botocore.exceptions import ClientError

from tests.real_aws.account import refusal


def key(sort):
    return {"pk": {"S": "p"}, "sk": {"S": sort}}


def insert(table, sort, **more):
    return {"TableName": table, "Item": key(sort) | more, "ConditionExpression": "attribute_not_exists(pk)"}


def sorts(account, table):
    partition = {"KeyConditionExpression": "pk = :p", "ExpressionAttributeValues": {":p": {"S": "p"}}}
    items = account.dynamodb.query(TableName=table, ConsistentRead=True, **partition)["Items"]
    return [item["sk"]["S"] for item in items]


def test_a_failed_condition_cancels_the_whole_transaction_and_is_named_by_index(account):
    table = account.table()
    account.dynamodb.put_item(**insert(table, "b"))
    assert refusal(account.dynamodb.put_item, **insert(table, "b")) == "ConditionalCheckFailedException"

    with pytest.raises(ClientError) as caught:
        account.dynamodb.transact_write_items(TransactItems=[{"Put": insert(table, sort)} for sort in "abc"])
    codes = [reason["Code"] for reason in caught.value.response["CancellationReasons"]]
    assert codes == ["None", "ConditionalCheckFailed", "None"]
    assert sorts(account, table) == ["b"]


def test_a_transaction_takes_100_actions_and_one_for_each_item(account):
    table, write = account.table(), account.dynamodb.transact_write_items
    puts = [{"Put": insert(table, str(number))} for number in range(101)]
    assert refusal(write, TransactItems=puts) == "ValidationException"
    assert refusal(write, TransactItems=puts[:1] * 2) == "ValidationException"
    write(TransactItems=puts[:100])
    assert len(sorts(account, table)) == 100


def test_an_item_takes_400_kb(account):
    table = account.table()
    account.dynamodb.put_item(**insert(table, "a", data={"S": "x" * 400_000}))
    assert refusal(account.dynamodb.put_item, **insert(table, "b", data={"S": "x" * 410_000})) == "ValidationException"


def test_consistent_reads_see_the_last_write_and_a_query_is_in_byte_order(account):
    table = account.table()
    for sort in ("a", "9", "B", "10", "#"):
        account.dynamodb.put_item(**insert(table, sort))
    assert sorts(account, table) == ["#", "10", "9", "B", "a"]
    gets = [{"Get": {"TableName": table, "Key": key(sort)}} for sort in ("a", "missing", "#")]
    replies = account.dynamodb.transact_get_items(TransactItems=gets)["Responses"]
    assert [reply.get("Item") for reply in replies] == [key("a"), None, key("#")]
