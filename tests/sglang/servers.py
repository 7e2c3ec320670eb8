"""Real SGLang servers on loopback. Importing SGLang is slow, so they are forked after that."""

import json
import multiprocessing
import os
import signal
import sys
import traceback
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import psutil

from kvpeer.lab.sglang_host import CPU_FLAGS, PEER_STORAGE
from kvpeer.lab.vllm_host import free_port
from tests.sglang import cpu
from tests.support.waiting import wait_until

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGE_TOKENS = 16
START_LIMIT_S = 420
ADMIN_KEY = "for-tests"  # SGLang updates weights only if it has one.

_FLAGS = f"""
    --host 127.0.0.1 --dtype float32 --skip-server-warmup --sleep-on-idle
    --context-length 2048 --max-total-tokens 2048 --max-running-requests 8 --hicache-ratio 2
    --page-size {PAGE_TOKENS} --hicache-storage-backend dynamic --admin-api-key {ADMIN_KEY}
"""
_http = build_opener(ProxyHandler({}))


class Launcher:
    """A copy of this process from before any test had run, and so with none of their state."""

    def __init__(self):
        self._pipe, theirs = multiprocessing.Pipe()
        if not (pid := os.fork()):
            self._pipe.close()
            _launch_for(theirs)
        self._pid = pid
        theirs.close()

    def start(self, flags, folder):
        self._pipe.send((flags, folder))
        return self._pipe.recv()

    def close(self):
        self._pipe.close()
        os.waitpid(self._pid, 0)


def _launch_for(pipe):
    try:
        cpu.ensure_native_hash()  # It may have to be compiled, which other tests need not wait for.
        with suppress(EOFError):
            while True:
                flags, folder = pipe.recv()
                if pid := os.fork():
                    pipe.send(pid)
                else:
                    pipe.close()
                    _serve(flags, folder)
                    break
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)  # Never back into pytest.


def _serve(flags, folder):
    os.setsid()
    log = (folder / "log").open("w", buffering=1)
    for fd in (1, 2):
        os.dup2(log.fileno(), fd)
    sys.stdout = sys.stderr = log
    # A file, since PyTorch's TCP rendezvous listens on every interface.
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{folder}/rendezvous"
    cpu.serve(flags)


class Server:
    def __init__(self, launcher, model, folder, entry, more_flags=()):
        self.address, self._log = entry.get("listen"), folder / "log"
        self._url = f"http://127.0.0.1:{(port := free_port())}"
        config = json.dumps({**PEER_STORAGE, "kvpeer": entry})
        flags = [*_FLAGS.split(), "--model-path", str(model), "--port", str(port), *more_flags]
        flags += ["--hicache-storage-backend-extra-config", config]
        for name, value in CPU_FLAGS.items():
            flags += [f"--{name.replace('_', '-')}", *([] if value is True else [value])]
        self._log.touch()
        self._leftovers = set()  # Files in /dev/shm that SGLang does not remove.
        self._process = psutil.Process(launcher.start(flags, folder))

    def wait_until_ready(self):
        def is_ready():
            assert self.is_running(), self.log()[-8000:]
            return "ready to roll" in self.log()

        wait_until(is_ready, START_LIMIT_S)
        mapped = (each.path for child in self._process.children() for each in child.memory_maps())
        self._leftovers = {Path(path) for path in mapped if "/sglang_loads_" in path}

    def is_running(self):
        return self._process.status() != psutil.STATUS_ZOMBIE

    def log(self):
        return self._log.read_text(errors="replace")

    def complete(self, prompt, **fields):
        """The text, and the number of prompt tokens that came from storage."""
        sampling = {"temperature": 0, "max_new_tokens": 4}
        reply = self.post("/generate", text=prompt, sampling_params=sampling, **fields)
        details = json.loads(reply)["meta_info"].get("cached_tokens_details") or {}
        return json.loads(reply)["text"], details.get("storage") or 0

    def score(self, prompt, **fields):
        """The next token's log-probability, which shows changes that the text may not."""
        sampling = {"temperature": 0, "max_new_tokens": 1}
        body = {"text": prompt, "sampling_params": sampling, "return_logprob": True, **fields}
        reply = json.loads(self.post("/generate", **body))["meta_info"]
        details = reply.get("cached_tokens_details") or {}
        return reply["output_token_logprobs"][0][0], details.get("storage") or 0

    def post(self, path, **body):
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {ADMIN_KEY}"}
        request = Request(self._url + path, json.dumps(body).encode(), headers)
        try:
            with _http.open(request, timeout=150) as response:
                return response.read()
        except HTTPError as error:
            raise AssertionError(f"{path}: {error.read()}\n{self.log()[-4000:]}") from None

    def flush(self):
        """It waits for the writes that follow a reply."""
        self.post("/flush_cache?timeout=60")

    @contextmanager
    def frozen(self):
        processes = [self._process, *self._process.children(recursive=True)]
        os.killpg(self._process.pid, signal.SIGSTOP)
        try:
            stopped = (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)
            wait_until(lambda: all(process.status() in stopped for process in processes))
            yield
        finally:
            os.killpg(self._process.pid, signal.SIGCONT)

    def stop(self):
        self._process.terminate()
        wait_until(lambda: not self.is_running(), 120)

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        wait_until(lambda: not self.is_running())
        for path in self._leftovers:
            path.unlink(missing_ok=True)
