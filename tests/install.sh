#!/usr/bin/env bash
# Installs jdnn as a user would, from a wheel and from a git URL, and runs every operator on its
# fast route: outside the checkout, with nothing on the PATH, and so with no C compiler.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
"${PYTHON:-python3}" -m venv venv
python=$work/venv/bin/python
cp "$checkout/tests/installed.py" .

for source in ${SOURCES:-wheel git}; do
  package=git+file://$checkout
  if [ "$source" = wheel ]; then
    mkdir source && cp -r "$checkout"/{jdnn,pyproject.toml,README.md,LICENSE} source
    "$python" -m pip wheel --quiet --no-deps --wheel-dir wheels ./source
    package=$(echo wheels/jdnn-*.whl)
  fi
  "$python" -m pip install --quiet --only-binary jax,jaxlib,numpy,llvmlite "$package"
  PATH=/nonexistent PYTHONPATH= "$python" installed.py
  "$python" -m pip uninstall --quiet --yes jdnn
  echo "jdnn runs when installed from $source"
done
