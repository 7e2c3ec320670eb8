from functools import partialmethod

from tests.support.patience import PATIENT
from tests.tiering.test_library_docs import examples
from tiering import Tier


def test_the_example_passes_its_own_assertions(monkeypatch):
    monkeypatch.setattr(Tier, "__init__", partialmethod(Tier.__init__, **PATIENT))
    (example,) = examples("handoff.md")
    assert "assert torch.equal" in example
    exec(example, {})
