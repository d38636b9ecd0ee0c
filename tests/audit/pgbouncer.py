"""A real PgBouncer in transaction mode, on loopback, in front of the tests' PostgreSQL."""

import os
import shutil
import socket
import subprocess
from contextlib import contextmanager

import pytest
import sqlalchemy as sa
from tenacity import Retrying, stop_after_delay, wait_fixed

SETTINGS = """
[databases]
* = host={server.host} port={server.port} user={server.username}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = 3
server_round_robin = 1
server_login_retry = 0
"""


@contextmanager
def pooled(url, folder):
    """The same database, through a pooler that lasts as long as the block."""
    if not (program := shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")):
        pytest.skip("no PgBouncer; on Debian, run: apt-get install pgbouncer")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = sa.make_url(url)
    (settings := folder / "pgbouncer.ini").write_text(SETTINGS.format(server=server, port=port))
    as_user = ["--user", "nobody"] if os.geteuid() == 0 else []  # it refuses to run as root
    with subprocess.Popen([program, "--quiet", *as_user, settings]) as process:
        try:
            waiting = Retrying(stop=stop_after_delay(30), wait=wait_fixed(0.02), reraise=True)
            waiting(socket.create_connection, ("127.0.0.1", port)).close()
            yield server.set(port=port).render_as_string(hide_password=False)
        finally:
            process.kill()
