"""Real Redis and Valkey servers on loopback."""

import os
import shutil
import signal
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from kvpeer.ports import free_port
from tests.support.waiting import wait_until

PROGRAMS = ("redis-server", "valkey-server")
_VALKEY_FOLDER = Path(__file__).parents[2] / ".venv-valkey/bin"  # Where .ci/run installs it.


class RedisServer:
    """Starts empty every time, and always on the same port."""

    def __init__(self, folder, *options, password=None, program="redis-server"):
        self._redis = pytest.importorskip("redis")
        path = shutil.which(program, path=f"{os.environ['PATH']}{os.pathsep}{_VALKEY_FOLDER}")
        if path is None:
            pytest.skip(f"{program} is not installed: see tests/README.md")
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = self._redis.Redis("127.0.0.1", self.port, password=password, retry=None)
        self._command = [path, "--bind", "127.0.0.1", "--port", str(self.port)]
        self._command += ["--save", "", "--dir", str(folder), "--dbfilename", f"{self.port}.rdb"]
        self._command += ["--repl-diskless-sync-delay", "0", *options]
        if password:
            self._command += ["--requirepass", password]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        self.client.close()

    def start(self):
        self._process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        wait_until(self._answers)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def entries(self):
        """The names of the directory's entries, without the leases and the roster."""
        return list(self.client.scan_iter("kvpeer:*", count=1000, _type="zset"))

    def role(self):
        """`master`, or `slave` once it has its primary's data."""
        state = self.client.info("replication")
        return state["role"] if state.get("master_link_status", "up") == "up" else None

    def _answers(self):
        assert self._process.poll() is None, "redis-server exited"
        try:
            return self.client.ping()
        except self._redis.ConnectionError:
            return False


@contextmanager
def redis_cluster(folder, *options, shards=3, standby=False, program="redis-server"):
    """The shards' primaries and, with `standby`, a replica of the first one."""
    with ExitStack() as stack:
        servers = []
        for number in range(shards + standby):
            bus_port = free_port()
            own = ["--cluster-enabled", "yes", "--cluster-port", str(bus_port)]
            own += ["--cluster-config-file", f"nodes-{number}.conf"]
            server = stack.enter_context(RedisServer(folder, *own, *options, program=program))
            server.client.execute_command("CLUSTER", "SET-CONFIG-EPOCH", number + 1)
            if number < shards:
                first, end = (16384 * edge // shards for edge in (number, number + 1))
                server.client.execute_command("CLUSTER", "ADDSLOTSRANGE", first, end - 1)
            for other in servers:
                other.client.execute_command("CLUSTER", "MEET", "127.0.0.1", server.port, bus_port)
            servers.append(server)
        wait_until(lambda: all(s.client.cluster("info")["cluster_state"] == "ok" for s in servers))
        if standby:
            primary = servers[0].client.execute_command("CLUSTER", "MYID")
            servers[-1].client.execute_command("CLUSTER", "REPLICATE", primary)
            wait_until(lambda: servers[-1].role() == "slave")
            # A shard that has not heard of the replica would refuse it its vote.
            wait_until(lambda: all(_knows_a_replica(server) for server in servers))
        yield servers


def _knows_a_replica(server):
    return any("slave" in node["flags"] for node in server.client.cluster("nodes").values())
