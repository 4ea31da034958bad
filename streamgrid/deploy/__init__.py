"""Starting clusters."""

from streamgrid.deploy.embedded import run, run_async

__all__ = ["run", "run_async"]
