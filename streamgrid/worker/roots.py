"""A worker's `--root` folders, and what the daemon itself does within them."""

import os
from collections.abc import Mapping
from pathlib import Path

from streamgrid.files.confinement import UNCONFINED, Confinement, real_roots
from streamgrid.logging_setup import log
from streamgrid.pipeline import allowlist
from streamgrid.pipeline.task_types import BEYOND_ROOTS
from streamgrid.protocol.grants import lies_in
from streamgrid.tasks import BUILTINS
from streamgrid.worker.config import WorkerConfig


class Roots:
    """Links in the roots' own paths are followed once, as the worker starts. Raises ConfigError."""

    def __init__(self, config: WorkerConfig, spools: Path) -> None:
        self.real = real_roots(config.roots)
        self.names = tuple(dict.fromkeys([*map(os.path.abspath, config.roots), *self.real]))
        """The roots as they were given too, since a pipeline may use either form."""
        self._config, self._spools = config, spools

    def announce(self) -> None:
        config = self._config
        if not self.real:
            return
        code = allowlist.common(config.allowed, BEYOND_ROOTS) or ()
        code += tuple(each for each in config.allowed or () if _may_match_more(each))
        if code:
            log.warning(
                "only built-in tasks keep to the roots; --allow also lets jobs run code, which can "
                "use any file",
                roots=self.real,
                code=code,
            )
        else:
            log.info("tasks keep to the roots, and none may run code", roots=self.real)
        for own in filter(None, (self._spools.parent, config.token_file, config.secrets_dir)):
            if lies_in(os.path.realpath(own), self.real):
                log.warning("a root lets jobs use the worker's own files", path=str(own))

    def remove_temporary(self, path: str, grants: Mapping[str, bool] | None) -> None:
        """Blocks. The coordinator names the file, so it must be a spool or within bounds."""
        is_spool = Path(os.path.normpath(path)).parent == Path(os.path.normpath(self._spools))
        (UNCONFINED if is_spool else Confinement(self.real, grants)).remove_temporary(path)


def _may_match_more(pattern: str) -> bool:
    """Whether a pattern lets in a user's task or a plugin's."""
    return ":" in pattern or not allowlist.common([pattern], list(BUILTINS))
