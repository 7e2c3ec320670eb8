"""The other end of a `Proxy`. It runs against any release, so it imports none of them."""

import json
import os
import sys
import traceback
from pathlib import Path
from pkgutil import resolve_name

from surface import PACKAGES


def check_imports(root):
    """The editable install would otherwise pass for the release, and every test would pass."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in PACKAGES and not Path(module.__file__).is_relative_to(root):
            raise ImportError(f"{name} came from {module.__file__}, and not from {root}")


def main(root, name, arguments):
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Libraries log to stdout.
    target = resolve_name(name)(*json.loads(arguments))
    for line in sys.stdin:
        method, arguments = json.loads(line)
        try:
            answer = None, getattr(target, method)(*arguments)
            check_imports(root)
        except Exception:
            answer = traceback.format_exc(), None
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
