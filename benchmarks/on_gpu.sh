#!/usr/bin/env bash
# Runs the CUDA tests and the benchmark on this checkout, with the machine's own torch and `make gpu-kit`'s wheels.
# Arguments go to the benchmark.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
site=build/gpu

rm -rf $site
"$python" -m pip install --quiet --no-index --no-deps --target $site gpu-kit/*.whl
mkdir $site/forkpoint
ln -s "$PWD"/sdk/[!_]* "$PWD"/sdk/__*.py "$PWD/backends" "$PWD/strategies" $site/forkpoint/
export PYTHONPATH=$PWD/$site HF_HUB_OFFLINE=1 HF_HUB_DISABLE_TELEMETRY=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1

status=0
"$python" -m pytest -p pytest_asyncio.plugin -p xdist.plugin -q --numprocesses auto --maxprocesses 12 \
    -m cuda tests/local || status=$?
"$python" -m benchmarks.gpu "$@"
exit $status
