# shellcheck shell=bash
# Sourced by the test, CI and benchmark scripts: where things are kept, and how they get installed.

cache=${XDG_CACHE_HOME:-$HOME/.cache}/rowferry
# Outside the checkout, so that a fresh clone reuses the built dependencies.
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$cache/target}

install_packages() {
    if ! command -v apt-get >/dev/null; then
        echo "install these with your package manager, then run this again: $*" >&2
        exit 1
    fi
    local as_root=()
    [ "$(id -u)" = 0 ] || as_root=(sudo)
    "${as_root[@]}" apt-get update -q
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qy "$@"
}

postgres_folder() {
    { printf '%s\n' /usr/lib/postgresql/*/bin/initdb | sort -rV; command -v initdb; } |
        while read -r initdb; do
            if [ -x "$initdb" ]; then dirname "$(realpath "$initdb")"; fi
        done | sed -n 1p
}

# Sets ROWFERRY_PG_BIN to a folder with initdb, postgres and psql.
need_postgres() {
    if [ -z "${ROWFERRY_PG_BIN:-}" ]; then
        [ -n "$(postgres_folder)" ] || install_packages postgresql
        ROWFERRY_PG_BIN=$(postgres_folder) || true
    fi
    export ROWFERRY_PG_BIN
}

# Sets ROWFERRY_MYSQL_PATH to the folders with MariaDB's server and client. To test against MySQL, set it
# to MySQL's, and set ROWFERRY_TEST_MYSQL=1.
need_mariadb() {
    if [ -z "${ROWFERRY_MYSQL_PATH:-}" ]; then
        ROWFERRY_MYSQL_PATH=$PATH:/usr/sbin
        PATH=$ROWFERRY_MYSQL_PATH command -v mariadbd >/dev/null || install_packages mariadb-server
    fi
    export ROWFERRY_MYSQL_PATH
}

# Prints the path of a program: from the PATH, or else from a package of conda-forge.
from_conda() {
    local program=$1 package=$2 path
    path=$(command -v "$program" || echo "$cache/$program/bin/$program")
    if [ ! -x "$path" ]; then
        if ! command -v micromamba >/dev/null; then
            echo "install $program, or micromamba to fetch it with, then run this again" >&2
            exit 1
        fi
        micromamba create --quiet --yes --prefix "$cache/$program" --override-channels --channel conda-forge "$package" >&2
    fi
    echo "$path"
}

need_minio() {
    ROWFERRY_MINIO=${ROWFERRY_MINIO:-$(from_conda minio minio-server)}
    export ROWFERRY_MINIO
}

# Installs a requirements file into a Python environment of the project's own, and sets ROWFERRY_PYTHON.
need_python() {
    export ROWFERRY_PYTHON=$cache/python/bin/python
    if ! "$ROWFERRY_PYTHON" -m pip --version >/dev/null 2>&1; then
        python3 -c 'import ensurepip' 2>/dev/null || install_packages python3-venv
        python3 -m venv --clear "$cache/python"
    fi
    "$ROWFERRY_PYTHON" -m pip install --quiet --disable-pip-version-check --requirement "$1"
}
