"""Earlier releases, taken from this repository's history."""

import io
import os
import subprocess
import tarfile

import pytest

from tests.support.workers import ROOT

RELEASES = FIRST_RELEASE, SECOND_RELEASE = "cd7ae5d", "7225b22"
"""Versions 0.1.0 and 0.2.0."""
TODAY = "today"


def extract(commit, folder, *paths):
    archive = subprocess.run(["git", "archive", commit, *paths], cwd=ROOT, capture_output=True)
    if archive.returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"This clone lacks the commit {commit}.")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")


def install(release, folder):
    """Python that starts in this folder imports that release's msgflow."""
    folder.mkdir(exist_ok=True)
    if release == TODAY:
        (folder / "msgflow").symlink_to(ROOT / "msgflow")
    else:
        extract(release, folder, "msgflow")
