#!/bin/sh
# Empties a warm node's folder of all that its last run has made. Argument: the folder.
set -eu

remove() {
    rm -rf -- "$1" 2>/dev/null || { chmod -R u+rwX -- "$1" && rm -rf -- "$1"; }
}

main() {
    cd "$1"
    [ ! -e container/enter ] || container/enter --remove
    for name in * .[!.]* ..?*; do
        case $name in
        began | runner.pyz | shards | container) ;;
        *) remove "$name" ;;
        esac
    done
}

main "$@" </dev/null
