"""Test an app on this machine: `Sandbox` runs it on local AWS, and `explore` tries every delivery order."""

from importlib.util import find_spec

from msgflow.core.errors import ConfigError

if not all(map(find_spec, ("moto", "flask", "flask_cors"))):
    raise ConfigError(
        "Local AWS needs moto. Install the testing extra from msgflow's source folder: "
        "pip install '/path/to/msgflow[testing]'."
    )

from msgflow.testing.explore import explore
from msgflow.testing.sandbox import Sandbox

__all__ = ["Sandbox", "explore"]
