"""Clients, the wire format, limits, batching and publishers."""
