"""Short ways to write records in tests."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from uuid import uuid4

from msgflow.core.store import Address, Record, Write

A, B, C = Address("p", "a"), Address("p", "b"), Address("q", "c")


def create(address, data="data", expires=None):
    return Write(address, None, Record(address, uuid4().hex, data, expires))


def update(old, data="updated", expires=None):
    return Write(old.address, old, Record(old.address, uuid4().hex, data, expires))


def renew(old, data="renewed", expires=None):
    return Write(old.address, old, replace(old, data=data, expires=expires))


def delete(old):
    return Write(old.address, old, None)


def put(store, write):
    store.commit([write])
    return write.new


def together(*functions):
    """Start the functions at once, each in a thread, and return their results."""
    barrier = threading.Barrier(len(functions))

    def run(function):
        barrier.wait()
        return function()

    with ThreadPoolExecutor(len(functions)) as threads:
        return list(threads.map(run, functions))
