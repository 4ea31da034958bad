"""What `up` has started from this machine, so that `down` stops that, whatever has changed since.

Each cluster has one JSON file, which is a stored format.
"""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import msgspec
from msgspec import Struct, field

from streamgrid.errors import StreamgridError, cause_of
from streamgrid.files.durability import make_lasting_folder
from streamgrid.files.format_versions import read_versioned
from streamgrid.files.staging import replace_file
from streamgrid.state_dir import default_state_dir

VERSION = 1


class SshDaemon(Struct, frozen=True):
    """One daemon's place on a host, and the way there."""

    cluster: str
    name: str
    host: str
    command: str
    ssh: tuple[str, ...]
    folder: str
    """Where ssh is run, for the paths among its arguments."""


class StartedCluster(Struct):
    ssh: str | None = None
    """The cluster file's absolute path."""
    ray: str | None = None
    daemons: list[SshDaemon] = field(name="posts", default_factory=list)
    version: int = VERSION

    @property
    def flag(self) -> str:
        return f"--ssh {self.ssh}" if self.ssh else f"--ray {self.ray}"

    @property
    def path(self) -> Path:
        return _folder() / f"{hashlib.sha256(self.flag.encode()).hexdigest()[:16]}.json"

    @property
    def how_to_forget(self) -> str:
        """Advice for when `down` fails, which it would do for ever on a host that is gone."""
        return f"if it is gone for good, remove {self.path}"

    def add(self, daemons: Iterable[SshDaemon]) -> None:
        """Saves them before any is started, so that `down` knows of them whatever happens next."""
        places = {(each.cluster, each.name, each.host): each for each in (*self.daemons, *daemons)}
        self.daemons = list(places.values())
        self.save()

    def save(self) -> None:
        try:
            make_lasting_folder(_folder())
            replace_file(self.path, msgspec.json.encode(self))
        except OSError as error:
            raise StreamgridError(f"cannot write {self.path}: {cause_of(error)}") from None

    def forget(self) -> None:
        self.path.unlink(missing_ok=True)


def over_ssh(cluster_file: Path) -> StartedCluster:
    """What has been started from this cluster file. It may have no daemons."""
    empty = StartedCluster(ssh=str(cluster_file.resolve()))
    return _read(empty.path) if empty.path.exists() else empty


def entries() -> list[StartedCluster]:
    return [_read(path) for path in sorted(_folder().glob("*.json"))]


def _folder() -> Path:
    return default_state_dir("started")


def _read(path: Path) -> StartedCluster:
    try:
        return read_versioned(path, StartedCluster, VERSION)
    except (OSError, msgspec.DecodeError) as error:
        raise StreamgridError(f"cannot read {path}: {cause_of(error)}") from None
