"""Receive, run in lanes, renew, settle, stop."""
