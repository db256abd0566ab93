"""`python -m msgflow`."""

from msgflow.cli import main

if __name__ == "__main__":
    main(prog_name="msgflow")
