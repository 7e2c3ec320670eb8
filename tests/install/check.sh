#!/usr/bin/env bash
# Installs a wheel, and then the last commit by its git URL, as a user would. Each must serve and
# fetch from outside the checkout. With --lowest, so must the lowest versions in pyproject.toml.
# PYTHON names the interpreter to make the environment with.
set -euo pipefail

checkout=$(cd "$(dirname "$0")/../.." && pwd)
scratch=$(mktemp -d)
server=
trap '[ -z "$server" ] || kill "$server"; rm -rf "$scratch"' EXIT
export UCX_NET_DEVICES=lo
unset PYTHONPATH PYTHONDONTWRITEBYTECODE

"${PYTHON:-python3}" -m venv "$scratch/venv"
cd "$scratch"
export PATH="$scratch/venv/bin:$PATH"

install() {
    # The constraints keep nixl from choosing the newest torch, with gigabytes of CUDA libraries.
    pip install --quiet --no-compile --constraint "$checkout/constraints.txt" "$1"
}

serve_and_fetch() {
    rm -f ./*.safetensors serve.out
    python - <<'PYTHON'
import importlib.util, sys
import numpy as np
from safetensors.numpy import save_file

for package in ("kvpeer", "tiering", "p2p", "transports"):
    assert importlib.util.find_spec(package).origin.startswith(sys.prefix), package
assert importlib.util.find_spec("tools") is None
random = np.random.default_rng(0)
keys, blocks = (random.integers(256, size=(16, width), dtype=np.uint8) for width in (32, 65536))
save_file({"keys": keys, "blocks": blocks}, "served.safetensors")
PYTHON
    mkfifo serve.out
    kvpeer serve --load served.safetensors --capacity 1MiB >serve.out &
    server=$!
    read -r -t 120 _ _ address <serve.out
    kvpeer fetch "$address" --keys served.safetensors --out fetched.safetensors
    kill "$server"
    wait "$server"
    server=
    python - <<'PYTHON'
from safetensors.numpy import load_file

served, fetched = load_file("served.safetensors"), load_file("fetched.safetensors")
assert all(served[name].tobytes() == fetched[name].tobytes() for name in ("keys", "blocks"))
PYTHON
}

echo "== a wheel"
pip wheel --quiet --no-deps --wheel-dir dist "$checkout"
install dist/kvpeer-*.whl
serve_and_fetch

# Both ways have the same dependencies, which take most of the time, so those stay.
pip uninstall --quiet --yes kvpeer
[ ! -e venv/bin/kvpeer ]

echo "== a git URL"
install "git+file://$checkout"
serve_and_fetch

echo "== the node alone"
"$checkout/deploy/install-node.sh" "$scratch/node"
[ ! -e "$(echo node/lib/*/site-packages)/torch" ]
node/bin/kvpeer doctor

[ "${1:-}" = --lowest ] || exit 0

echo "== the lowest versions"
python "$checkout/tests/install/lowest.py" >lowest.txt
pip install --quiet --no-compile --requirement lowest.txt pytest pytest-timeout
pip install --quiet --no-build-isolation --no-deps --force-reinstall "$checkout"
pip check
serve_and_fetch
# Between them, these use every dependency and every extra.
cd "$checkout"
CI=true pytest --quiet -p no:cacheprovider -m "not slow and not gpu" \
    tests/guards/test_secret.py \
    tests/p2p/test_redis_deployments.py \
    tests/tiering/test_metrics.py \
    tests/tiering/test_transformers.py::test_kv_from_a_peer_is_exact \
    tests/tools/test_cli.py \
    tests/tools/test_replay.py::test_peers_recover_what_round_robin_loses \
    tests/tools/test_status.py

echo "All three installs serve and fetch."
