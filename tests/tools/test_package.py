"""`kvpeer` is the name that people install, so the library can be imported from it."""

import subprocess
import sys

import pytest

import kvpeer
import tiering


def test_it_has_every_export_of_tiering_and_no_other():
    names = {}
    exec("from kvpeer import *", names)
    del names["__builtins__"]
    assert names == {name: getattr(tiering, name) for name in tiering.__all__}
    assert {"Tier", "Model", "attach"} <= names.keys() <= set(dir(kvpeer))
    with pytest.raises(ImportError, match="'Teir'"):
        exec("from kvpeer import Teir")


def test_the_library_is_imported_only_when_it_is_used():
    program = """if True:
        import sys
        from kvpeer import console
        assert "tiering" not in sys.modules
        from kvpeer import Tier
        assert "tiering" in sys.modules
    """
    subprocess.run([sys.executable, "-c", program], check=True)
