"""Real `vllm serve` processes on loopback."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from http.client import HTTPResponse
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

from kvpeer.console import Failure
from kvpeer.lab.vllm_host import unlink_pool
from kvpeer.ports import free_port

START_LIMIT_S = 420  # Several times what a start takes on two crowded cores.
REPLY_LIMIT_S = 150

http = build_opener(ProxyHandler({}))


def with_tier(tier: Mapping[str, object], pool_bytes: int) -> dict[str, object]:
    """A `--kv-transfer-config` for one secondary tier, which must name its port."""
    return {
        "kv_connector": "OffloadingConnector",
        "kv_role": "kv_both",
        "engine_id": f"kvpeer-{os.getpid()}-{tier['port']}",
        "kv_connector_extra_config": {
            "spec_name": "TieringOffloadingSpec",
            "cpu_bytes_to_use": pool_bytes,
            "secondary_tiers": [tier],
        },
    }


def attached_to(socket: Path) -> dict[str, object]:
    """A `--kv-transfer-config` for `PeerConnector`."""
    return {
        "kv_connector": "PeerConnector",
        "kv_connector_module_path": "tiering.vllm",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"attach": str(socket)},
    }


class VllmServer:
    def __init__(
        self,
        arguments: Sequence[str],
        transfer: Mapping[str, object] | None,
        variables: Mapping[str, str],
        log: Path,
    ) -> None:
        """`arguments` follow `vllm serve`, and `variables` are added to this process's own."""
        self._log, self._engine_id = log, transfer and transfer.get("engine_id")
        self.url = f"http://127.0.0.1:{(port := free_port())}"
        command = [str(Path(sys.executable).with_name("vllm")), "serve", *arguments]
        command += ["--host", "127.0.0.1", "--port", str(port), "--enable-prompt-tokens-details"]
        if transfer:
            command += ["--kv-transfer-config", json.dumps(transfer)]
        with log.open("w") as output:
            self._process = subprocess.Popen(
                command,
                env={**os.environ, **variables},
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def wait_until_ready(self) -> None:
        give_up_at = time.monotonic() + START_LIMIT_S
        while not ("Application startup complete" in self.log() and self._answers()):
            if self._process.poll() is not None or time.monotonic() > give_up_at:
                print(self.log()[-8000:], file=sys.stderr)
                raise Failure("vllm serve did not start: the end of its log is above")
            time.sleep(0.1)

    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def send(self, path: str, **body: object) -> HTTPResponse:
        headers = {"Content-Type": "application/json"}
        request = Request(self.url + path, json.dumps(body).encode(), headers)
        response: HTTPResponse = http.open(request, timeout=REPLY_LIMIT_S)
        return response

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        if self._engine_id:
            unlink_pool(f"{self._engine_id}")

    def _answers(self) -> bool:
        with suppress(OSError), http.open(f"{self.url}/health", timeout=REPLY_LIMIT_S):
            return True
        return False
