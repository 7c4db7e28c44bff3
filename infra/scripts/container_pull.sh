#!/bin/sh
# Pulls an image, and prints its id. Arguments: the engine, the image as given and by its full name.
# The lines above set AUTH to a registry's login, as the engines store it, or to nothing.
set -u

pull() {
    if [ -z "${AUTH?}" ]; then
        $engine pull --quiet "$1"
        return
    fi
    # In memory, and only for as long as the pull takes.
    folder=$(mktemp -d /dev/shm/gpuflow.XXXXXX) || return
    trap 'rm -rf "$folder"' EXIT
    trap 'exit 1' HUP INT TERM PIPE
    printf '%s' "$AUTH" >"$folder/config.json"
    case $engine in
    *docker) $engine --config "$folder" pull --quiet "$1" ;;
    *) $engine pull --quiet --authfile "$folder/config.json" "$1" ;;
    esac
}

main() {
    engine=$1
    case $3 in
    localhost/*) ;;
    *) if pull "$3" >&2; then set -- "$1" "$3"; else echo stale; fi ;;
    esac
    $engine image inspect --format '{{.Id}}' "$2"
}

main "$@" </dev/null
