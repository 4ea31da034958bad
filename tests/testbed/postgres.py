"""A PostgreSQL server on loopback, with its data in a temporary folder."""

import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import psycopg

PROGRAMS = max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=Path()).parent
MISSING = None if PROGRAMS.name else "needs PostgreSQL in /usr/lib/postgresql"
PASSWORD = "correct-horse"
_SETTINGS = ("listen_addresses=127.0.0.1", "unix_socket_directories=", "shared_buffers=16MB")


class Postgres:
    """Every call blocks. It does not sync, which matters only to a machine that loses power."""

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="sg-postgres-"))
        self._user = {}
        if os.geteuid() == 0:  # as which the server refuses to run
            nobody = pwd.getpwnam("nobody")
            self._user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
        (self.folder / "password").write_text(PASSWORD)
        (self.folder / "password").chmod(0o644)
        flags = "-D data -U admin --pwfile password -A scram-sha-256 -E UTF8 --no-locale --no-sync"
        command = [PROGRAMS / "initdb", *flags.split()]
        subprocess.run(command, cwd=self.folder, check=True, capture_output=True, **self._user)
        self._held = socket.socket()  # so that nothing else takes the port during a restart
        self._held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._held.bind(("127.0.0.1", 0))
        self.port = self._held.getsockname()[1]
        self.url = self.url_for("admin", PASSWORD)
        self.start()
        return self

    def __exit__(self, *_):
        self.stop(signal.SIGQUIT)
        self._held.close()
        shutil.rmtree(self.folder)

    def url_for(self, user, password, port=None):
        return f"postgresql://{user}:{password}@127.0.0.1:{port or self.port}/postgres"

    def start(self, *settings):
        settings = (*_SETTINGS, "fsync=off", f"port={self.port}", *settings)
        command = [PROGRAMS / "postgres", "-D", "data", *(f"--{each}" for each in settings)]
        with (self.folder / "log").open("ab") as log:
            self._process = subprocess.Popen(command, cwd=self.folder, stderr=log, **self._user)
        while True:
            with suppress(psycopg.OperationalError):
                return self.query("SELECT 1")
            assert self._process.poll() is None, (self.folder / "log").read_text()
            time.sleep(0.02)

    def stop(self, how=signal.SIGINT):
        """SIGINT shuts it down, and SIGQUIT ends it as a crash would."""
        if self._process.poll() is None:
            children = psutil.Process(self._process.pid).children()
            self._process.send_signal(how)
            self._process.wait()
            psutil.wait_procs(children, 5)

    def connect(self):
        return psycopg.connect(self.url, autocommit=True)

    def query(self, statement):
        with self.connect() as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None
