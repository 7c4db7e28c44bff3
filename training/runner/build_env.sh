#!/bin/sh
# Builds the environment in $GPUFLOW_ENV unless a working one is there. Arguments: more packages.
set -eu

is_ready() {
    [ -f "$GPUFLOW_ENV/installed" ] &&
        "$GPUFLOW_UV" pip freeze --quiet --python "$python" 2>/dev/null |
        cmp -s - "$GPUFLOW_ENV/installed"
}

install() {
    set -- "$GPUFLOW_UV" pip install --quiet --compile-bytecode --python "$python" "$@"
    if [ -z "${GPUFLOW_TORCH_BACKEND:-}" ] || [ -n "${UV_TORCH_BACKEND:-}" ]; then
        "$@"
    elif ! "$@" --torch-backend "$GPUFLOW_TORCH_BACKEND" 2>/dev/null; then
        # The user's pin may predate that build. Verify shows whether this one fits the GPU.
        echo "no $GPUFLOW_TORCH_BACKEND build of torch could be installed, so the usual one is"
        "$@"
    fi
}

# uv sees only the environment's own packages. For the length of the install, each of the image's
# gets a stub there, so that uv keeps it where it meets the requirements.
borrow_packages() {
    printf '%s\n' "$GPUFLOW_BASE_PACKAGES" | tee "$1/base.pth" | while IFS= read -r folder; do
        for theirs in "$folder"/*.dist-info; do
            name=${theirs##*/}
            if [ -f "$theirs/METADATA" ] && mkdir "$1/$name" 2>/dev/null; then
                ln -s "$theirs/METADATA" "$1/$name/METADATA"
                printf '%s,,\n' "$name/METADATA" "$name/RECORD" >"$1/$name/RECORD"
            fi
        done
    done
}

remove_stubs() {
    for stub in "$1"/*.dist-info; do
        [ ! -L "$stub/METADATA" ] || rm -r "$stub"
    done
}

make_venv() {
    set -- "$GPUFLOW_UV" venv --quiet --no-project --python "$GPUFLOW_BASE_PYTHON" venv
    # Where other machines use the environment, they may lack this one's Python and its headers.
    if [ -z "${GPUFLOW_IS_SHARED:-}" ]; then
        "$@"
    elif ! "$@" --managed-python 2>/dev/null; then
        echo "uv could not download a Python, so the compute nodes have to have this machine's"
        "$@"
    fi
}

# A wheel that an earlier machine has built may be linked against the torch that it had then.
rebuild_for_another_torch() {
    torch=$("$GPUFLOW_UV" pip freeze --quiet --python "$python" | grep '^torch[= ]' || true)
    wheels=$(find "$UV_CACHE_DIR"/sdists-v* -name '*.whl' 2>/dev/null || true)
    if [ -n "$wheels" ] && [ -f "$GPUFLOW_BUILT_FOR" ] && [ "$(cat "$GPUFLOW_BUILT_FOR")" != "$torch" ]; then
        echo "torch has changed, so packages that come as source are built anew"
        rm -rf "$UV_CACHE_DIR"/sdists-v*
        install --reinstall "$@"
    fi
    echo "$torch" >"$GPUFLOW_BUILT_FOR"
}

main() {
    python=$GPUFLOW_ENV/venv/bin/python
    mkdir -p "$GPUFLOW_ENV"
    cd "$GPUFLOW_ENV"
    # Runs that want the same environment take turns. Without flock, uv's own lock has to do.
    if command -v flock >/dev/null; then
        exec 9>lock
        flock 9
    fi
    touch .
    if is_ready; then
        echo "reused the environment"
        return
    fi
    rm -rf installed venv source
    make_venv
    packages=$(echo venv/lib/python*/site-packages)
    [ -z "${GPUFLOW_BASE_PACKAGES:-}" ] || borrow_packages "$packages"
    mkdir source
    if [ -n "${GPUFLOW_PINS:-}" ]; then
        printf %s "$GPUFLOW_PINS" >pins.txt
        set -- --constraints "$GPUFLOW_ENV/pins.txt" "$@"
    fi
    if [ -n "$GPUFLOW_REQUIREMENTS" ]; then
        "$python" -m zipfile --extract "$GPUFLOW_ARCHIVE" source
        cd "source/$(dirname "$GPUFLOW_REQUIREMENTS")"
        set -- --requirements "$(basename "$GPUFLOW_REQUIREMENTS")" "$@"
    fi
    install "$@"
    [ -z "${GPUFLOW_BUILT_FOR:-}" ] || rebuild_for_another_torch "$@"
    remove_stubs "$GPUFLOW_ENV/$packages"
    "$GPUFLOW_UV" pip freeze --quiet --python "$python" >"$GPUFLOW_ENV/installed"
    echo "built the environment"
}

# The script itself arrives on standard input, so no command may read that.
main "$@" </dev/null
