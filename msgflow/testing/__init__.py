"""Test an app on this machine."""
