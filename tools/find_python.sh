#!/usr/bin/env bash
# Prints the path of a Python of the given version, such as 3.14: from PATH, from pyenv, or else got with micromamba.
set -euo pipefail
version=$1
own="$(cd "$(dirname "$0")/.." && pwd)/.venv-python$version"

# Each is run, because a shim of pyenv is on PATH whether or not its version is selected.
for python in "python$version" "$(pyenv prefix "$version" 2>/dev/null || true)/bin/python$version" "$own/bin/python"; do
  if "$python" -c 'import ensurepip, sys; print(sys.executable)' 2>/dev/null; then
    exit
  fi
done

if ! command -v micromamba >/dev/null; then
  echo "Python $version is needed: put python$version on PATH, or install micromamba." >&2
  exit 1
fi
micromamba create --quiet --yes --prefix "$own" --channel conda-forge "python=$version" pip >&2
echo "$own/bin/python"
