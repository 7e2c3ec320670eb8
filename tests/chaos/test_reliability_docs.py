import re

import pytest

from kvpeer.lab.chaos.scenarios import SCENARIOS
from tests.tiering.test_library_docs import DOCS, examples

PAGE = (DOCS / "reliability.md").read_text()


@pytest.mark.parametrize(
    "example", examples("../transports/README.md"), ids=["faults", "conformance"]
)
@pytest.mark.slow
def test_the_examples_pass_their_own_assertions(example):
    assert "assert " in example
    exec(example, {})


def test_every_measured_scenario_exists():
    measured = set(re.findall(r"^\| [^|`]+ \| `([a-z/-]+)` \|", PAGE, re.MULTILINE))
    stems = {re.sub(r"/(cma|tcp)$", "", scenario.name) for scenario in SCENARIOS}
    assert measured and measured <= stems
