#!/bin/sh
# Runs a command in the node's container, which it starts if need be, as after a reboot.
# Arguments: `--remove`, or else the command, with `--tty` before it for a terminal.
# The lines above set ENGINE, NAME, IMAGE, FOLDER, CACHE, GPUS, and MOUNTS with one on each line.
set -u

# Unmarked, or ending the run's processes would kill what has to clean up after the container.
engine() {
    # shellcheck disable=SC2086 # It may be `sudo -n docker`.
    env -u GPUFLOW_NODE_DIR ${ENGINE:?} "$@" </dev/null 9>&-
}

is_running() {
    [ "$(engine container inspect --format '{{.State.Running}}' "${NAME:?}" 2>/dev/null)" = true ]
}

remove() {
    engine rm --force "$NAME" >/dev/null 2>&1
    # Only a listing that works, and is empty, shows that it is gone.
    for _ in 1 2 3 4 5; do
        left=$(engine ps --all --quiet --filter "name=$NAME") || return
        [ -n "$left" ] || return 0
        sleep 1
    done
    echo "The container $NAME could not be removed." >&2
    return 1
}

start() {
    remove || return
    mkdir -p "${CACHE:?}/home" && touch "$CACHE/home"
    # All that it writes has to be this user's. A rootless engine's root is just that.
    user=$(id -u):$(id -g)
    if engine info | grep -Eq '^ *rootless(: true)?$'; then user=0:0; fi
    set -- --user "$user" --env "XDG_CACHE_HOME=$CACHE/home/.cache"
    [ "$user" = 0:0 ] || set -- "$@" --env "HOME=$CACHE/home" --env "USER=$(id -un)"
    case ${GPUS?}/$ENGINE in
    yes/*docker) set -- "$@" --gpus all --env NVIDIA_DRIVER_CAPABILITIES=compute,utility,video ;;
    yes/*podman) set -- "$@" --device nvidia.com/gpu=all ;;
    esac
    for device in /dev/infiniband/*; do
        [ ! -c "$device" ] || set -- "$@" --device "$device"
    done
    # RDMA pins its buffers. A rootless engine cannot raise the limit, and passes on the user's.
    if [ -d /dev/infiniband ] && [ "$user" = "$(id -u):$(id -g)" ]; then
        set -- "$@" --cap-add IPC_LOCK --ulimit memlock=-1:-1
    fi
    # Where a rented machine is told to end itself.
    [ ! -d /etc/gpuflow/signals ] || set -- "$@" --volume /etc/gpuflow/signals:/etc/gpuflow/signals
    while IFS= read -r mount; do
        set -- "$@" --volume "$mount"
    done <<END
${MOUNTS:?}
END
    # The host's network and shared memory. As process 1, the shell reaps what is left to it.
    engine run --detach --name "$NAME" --label gpuflow --network host --ipc host \
        --security-opt label=disable --stop-signal KILL --env GPUFLOW_IN_CONTAINER=1 "$@" \
        --entrypoint sh "${IMAGE:?}" -c 'while :; do sleep 3600 & wait; done' >/dev/null
}

if [ "$1" = --remove ]; then
    remove
    exit
fi
is_running || (
    exec 9>"${FOLDER:?}/container/lock"
    ! command -v flock >/dev/null || flock 9
    is_running || start
) || exit 125
options=--interactive
if [ "$1" = --tty ]; then
    options="--interactive --tty --env TERM=${TERM:-xterm}" && shift
fi
if [ "${CUDA_VISIBLE_DEVICES+set}" ]; then
    set -- env "CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES" "$@"
fi
# shellcheck disable=SC2086
exec $ENGINE exec $options --env "GPUFLOW_NODE_DIR=$FOLDER" "$NAME" "$@"
