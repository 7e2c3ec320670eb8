"""The source of each release and of today, and processes that import one of them alone."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

# The commits that today's code must stay compatible with. Add one at each release.
RELEASES = ["42aea8c"]

HERE = Path(__file__).parent


class RemoteError(Exception):
    """A call raised in the other process. The text is its traceback."""


@dataclass(frozen=True)
class Tree:
    root: Path

    @classmethod
    def of_commit(cls, commit, folder):
        git = subprocess.run(["git", "archive", commit], cwd=TODAY.root, capture_output=True)
        assert not git.returncode, f"these tests need a full clone: {git.stderr.decode()}"
        subprocess.run(["tar", "-x", "-C", folder], input=git.stdout, check=True)
        return cls(folder)

    @contextmanager
    def process(self, name, *arguments, variables=()):
        """Build `module:name` in a new process. The module is the tree's, or of this folder."""
        variables = {**os.environ, **dict(variables)}
        folders = [self.root, self.root / "tools", variables.get("PYTHONPATH")]
        variables["PYTHONPATH"] = os.pathsep.join(str(folder) for folder in folders if folder)
        command = [sys.executable, HERE / "worker.py", self.root, name, json.dumps(arguments)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, env=variables, text=True, **pipes) as process:
            try:
                yield Proxy(process)
            finally:
                process.kill()


TODAY = Tree(HERE.parents[1])


class Proxy:
    """Calls the methods of what a process has built. Arguments and results travel as JSON."""

    def __init__(self, process):
        self._process = process

    def __getattr__(self, method):
        return partial(self._call, method)

    def _call(self, method, *arguments):
        print(json.dumps([method, arguments]), file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        assert answer, f"the process ended with status {self._process.wait()}"
        error, value = json.loads(answer)
        if error:
            raise RemoteError(error)
        return value
