"""Declarations, errors and protocols: the vocabulary of every other layer."""
