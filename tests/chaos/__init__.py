"""A seeded fault campaign: real workers, PostgreSQL and the referee. Run `python -m tests.chaos --help`."""
