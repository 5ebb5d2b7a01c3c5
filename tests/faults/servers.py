"""Database servers that a test may restart."""

import os
import shlex
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import sqlalchemy as sa

from tests.live.server import eventually
from tests.site import needs

SCRIPT = Path(__file__).parents[2] / ".ci" / "databases"


class Servers:
    def __init__(self, folder, exports):
        self.folder, self.restarted = folder, []
        self.urls = dict(shlex.split(line)[1].split("=", 1) for line in exports)

    def restart(self, name):
        """Stop the server as a crash would, and wait until it is back."""
        if name == "postgresql":
            data = self.folder / "postgres"
            program = Path((data / "postmaster.opts").read_text().split()[0]).with_name("pg_ctl")
            words = [program, "restart", "-s", "-w", "-m", "immediate", "-D", data]
            subprocess.run(
                [*words, "-l", data / "log"], check=True, user=data.stat().st_uid, cwd="/"
            )
            return
        pid = int((self.folder / "mariadb.pid").read_text())
        program = Path(f"/proc/{pid}/exe").resolve()
        words = Path(f"/proc/{pid}/cmdline").read_text().split("\0")[1:-1]
        # The test server does not write each commit out by itself.
        self._ask_mariadb("FLUSH ENGINE LOGS")
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: not self._ask_mariadb("SELECT 1"))
        self.restarted.append(subprocess.Popen([program, *words], stderr=subprocess.DEVNULL))
        eventually(lambda: self._ask_mariadb("SELECT 1"))

    def _ask_mariadb(self, statement):
        engine = sa.create_engine(self.urls["CALIBRATION_TEST_MARIADB"], poolclass=sa.NullPool)
        with suppress(sa.exc.OperationalError), engine.connect() as connection:
            return connection.exec_driver_sql(statement)


@contextmanager
def own_servers():
    has_postgresql = shutil.which("initdb") or any(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    needs(has_postgresql and shutil.which("mariadb-install-db"), "no database servers installed")
    # pytest's own folders are closed to the servers' users.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        exports = subprocess.check_output([SCRIPT, "start", folder], text=True).splitlines()
        servers = Servers(Path(folder), exports)
        try:
            yield servers
        finally:
            subprocess.run([SCRIPT, "stop", folder], check=True)
            for process in servers.restarted:
                process.wait()
