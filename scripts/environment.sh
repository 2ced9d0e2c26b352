# Sourced by run and test: makes .venv, and installs into it whenever pyproject.toml has changed.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv

new_enough_python() {
  for python in ${PYTHON:+"$PYTHON"} python3 python3.14 python3.13 python3.12 python3.11 python; do
    if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      echo "$python"
      return
    fi
  done
  echo "Shardline needs Python 3.11 or newer. Install it, or set PYTHON to its path." >&2
  return 1
}

# install NAME [EXTRAS]
install() {
  local stamp=$venv/installed-$1.toml python
  cmp -s "$root/pyproject.toml" "$stamp" && return
  if [ ! -x "$venv/bin/pip" ]; then
    python=$(new_enough_python)
    "$python" -m venv "$venv" >&2
  fi
  echo "Installing into $venv. The first time, torch takes a few minutes." >&2
  "$venv/bin/pip" install --quiet --editable "$root${2:-}" >&2
  cp "$root/pyproject.toml" "$stamp"
}
