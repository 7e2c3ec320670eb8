"""Real Redis servers on loopback."""

import shutil
import signal
import socket
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

from tests.support.waiting import wait_until


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class RedisServer:
    """Starts empty every time, and always on the same port."""

    def __init__(self, folder, *options, password=None):
        self._redis = pytest.importorskip("redis")
        if shutil.which("redis-server") is None:
            pytest.skip("redis-server is not installed: apt-get install redis-server")
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = self._redis.Redis("127.0.0.1", self.port, password=password, retry=None)
        self._command = ["redis-server", "--bind", "127.0.0.1", "--port", str(self.port)]
        self._command += ["--save", "", "--dir", str(folder), *options]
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

    def _answers(self):
        assert self._process.poll() is None, "redis-server exited"
        try:
            return self.client.ping()
        except self._redis.ConnectionError:
            return False


@contextmanager
def redis_cluster(folder, shards=3):
    with ExitStack() as stack:
        servers = []
        for shard in range(shards):
            bus_port = free_port()
            options = ["--cluster-enabled", "yes", "--cluster-port", str(bus_port)]
            options += ["--cluster-config-file", f"nodes-{shard}.conf"]
            server = stack.enter_context(RedisServer(folder, *options))
            first, end = (16384 * edge // shards for edge in (shard, shard + 1))
            server.client.execute_command("CLUSTER", "ADDSLOTSRANGE", first, end - 1)
            for other in servers:
                other.client.execute_command("CLUSTER", "MEET", "127.0.0.1", server.port, bus_port)
            servers.append(server)
        wait_until(lambda: all(s.client.cluster("info")["cluster_state"] == "ok" for s in servers))
        yield servers
