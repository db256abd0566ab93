"""The same deltas on FIFO, which faithfully keeps the wrong order in which they were published."""

from examples.ordering.balance import check, declare

__all__ = ["app", "check", "messages", "naive"]

app, naive, messages = declare(".fifo")
