from tests.tiering.test_library_docs import examples


def test_the_example_passes_its_own_assertions():
    (example,) = examples("handoff.md")
    assert "assert torch.equal" in example
    exec(example, {})
