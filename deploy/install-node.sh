#!/bin/sh
# Install kvpeer into a new environment at $1, for a node or the commands alone.
# NIXL's wheels ask for torch and its CUDA libraries, several gigabytes that a node never imports.
set -eu
source=$(dirname "$0")/..
"${PYTHON:-python3}" -m venv "$1"
"$1/bin/python" - "$source/pyproject.toml" >"$1/requirements.txt" <<'END'
import sys, tomllib
with open(sys.argv[1], "rb") as file:
    project = tomllib.load(file)["project"]
print(*project["dependencies"], *project["optional-dependencies"]["redis"], sep="\n")
END
install="$1/bin/pip install --quiet --no-cache-dir"
grep -v '^nixl' "$1/requirements.txt" | xargs $install
sed -n '/^nixl/{p;s/^nixl/nixl-cu12/p}' "$1/requirements.txt" | xargs $install --no-deps "$source"
