#!/bin/sh
# The package steps on Ubuntu and Debian. driver_steps.sh is appended to this, and calls them.

export DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1

# `apt-get update` ignores the lock timeout, so the wait is ours. Exit 75 means that it ran out.
apt_get() {
    deadline=$(($(date +%s) + ${LOCK_SECONDS:?}))
    until said=$(LC_ALL=C apt-get --yes --quiet -o DPkg::Lock::Timeout=10 \
        -o Dpkg::Options::=--force-confold "$@" 2>&1); do
        case $said in
        *"Could not get lock"* | *"Unable to acquire the dpkg"* | *"Unable to lock"*)
            if [ "$(date +%s)" -ge "$deadline" ]; then
                echo "$said"
                exit 75
            fi
            sleep 1
            ;;
        *"dpkg was interrupted"*) dpkg --configure --pending || return 1 ;;
        *)
            echo "$said"
            return 1
            ;;
        esac
    done
    echo "$said"
}

install_compiler() {
    apt_get update || true
    apt_get install --no-install-recommends g++ python3-dev
}

install_container_engine() {
    apt_get update || true
    apt_get install docker.io
}

install_container_toolkit() {
    key=/usr/share/keyrings/gpuflow-nvidia-container.asc
    /usr/lib/apt/apt-helper download-file "${TOOLKIT:?}/gpgkey" "$key" || return 1
    # A second entry for the same repository, with another key, would make apt refuse them both.
    grep -rqs "$TOOLKIT/stable/deb" /etc/apt/sources.list.d ||
        echo "deb [signed-by=$key] $TOOLKIT/stable/deb/\$(ARCH) /" \
            >/etc/apt/sources.list.d/gpuflow-nvidia-container.list
    apt_get update || true
    apt_get install nvidia-container-toolkit
}

install_headers() {
    # Another of the host's sources may be broken. What we need will fail by itself, if it must.
    apt_get update || true
    apt_get install build-essential || return 1
    apt_get install "linux-headers-$1" && return 0
    echo "The headers of $1 are no longer published, so the current kernel is installed."
    flavour=$(echo "$1" | sed -E 's/^[0-9.]+(-[0-9]+|\+[a-z0-9.]+)*-//')
    apt_get install "linux-image-$flavour" "linux-headers-$flavour"
}

# In Debian's own entries, as a second entry for the same mirror can make apt refuse them both.
enable_contrib() {
    for list in /etc/apt/sources.list /etc/apt/sources.list.d/debian.sources; do
        if [ -f "$list" ]; then
            sed -i -E '/ contrib( |$)/! s/^((deb .* bookworm[a-z-]*|Components:) main)( |$)/\1 contrib\3/' "$list"
        fi
    done
}

add_repository() {
    [ "$2" != debian ] || enable_contrib
    keyring=$(mktemp -d)/cuda-keyring.deb
    /usr/lib/apt/apt-helper download-file "${REPOSITORY:?}/$1/${ARCH:?}/cuda-keyring_1.1-1_all.deb" "$keyring" ||
        return 1
    apt_get install "$keyring" || return 1
    rm -r "$(dirname "$keyring")"
    apt_get update || true
}

remove_driver() {
    # The container toolkit is no part of the driver, and the user may depend on it.
    old=$(dpkg-query --show --showformat '${db:Status-Status} ${Package}\n' | sed -n 's/^installed //p' |
        grep -E '^(cuda-drivers|(lib|firmware-|linux-modules-|linux-objects-)?nvidia-)' |
        grep -Ev 'container|docker|cuda-(toolkit|dev|gdb)' || true)
    # shellcheck disable=SC2086
    [ -z "$old" ] || apt_get purge --allow-change-held-packages $old
}

install_driver() {
    # In a command of its own, or the pin would not yet apply and the newest branch would come.
    apt_get install "nvidia-driver-pinning-$1" || return 1
    if [ "$2" = open ]; then
        apt_get install nvidia-open
    else
        apt_get install "cuda-drivers-$1"
    fi
}

install_fabric_manager() {
    package=nvidia-fabricmanager
    [ "${1%%.*}" -ge 580 ] || package=$package-${1%%.*}
    apt_get install --allow-downgrades "$package=$1*"
}

install_packages() {
    apt_get install "$@"
}

rebuild_initramfs() {
    if command -v update-initramfs >/dev/null; then
        update-initramfs -u -k all
    fi
}
