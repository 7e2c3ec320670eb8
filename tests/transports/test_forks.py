import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest


def run(story, path):
    command = [sys.executable, "-m", "tests.transports.forking", story, path]
    options = {"stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], **options) as process:
        try:
            errors = process.communicate(timeout=90)[1]
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 0 and "Traceback" not in errors, errors


@pytest.mark.parametrize("path", ["cma", "tcp"])
@pytest.mark.parametrize(
    "story",
    [
        "a_child_lets_go_and_exits",
        "a_lingering_child_keeps_nothing_alive",
        "new_tiers_work_in_children_and_grandchildren",
        "a_childs_agents_stay_out_of_the_parents_epoll_sets",
    ],
)
@pytest.mark.slow
def test_a_node_that_forks(story, path):
    run(story, path)


@pytest.mark.parametrize(
    "story",
    [
        "forks_amid_fences_and_writes",
        "a_child_forked_after_the_close_starts_afresh",
        "a_pool_is_private_in_a_child",
    ],
)
@pytest.mark.slow
def test_whichever_the_path(story):
    run(story, "cma")
