#!/bin/sh
# The package steps on Oracle Linux and Rocky. driver_steps.sh is appended to this, and calls them.

# dnf would wait for its lock for ever. Exit 75 means that our wait ran out.
run_dnf() {
    deadline=$(($(date +%s) + ${LOCK_SECONDS:?}))
    while true; do
        code=0
        said=$(dnf --assumeyes --setopt=exit_on_lock=True "$@" 2>&1) || code=$?
        if [ "$code" -ne 200 ]; then
            echo "$said"
            return "$code"
        elif [ "$(date +%s)" -ge "$deadline" ]; then
            echo "$said"
            exit 75
        fi
        sleep 1
    done
}

install_headers() {
    case $1 in
    *uek*) kernel_package=kernel-uek ;;
    *) kernel_package=kernel ;;
    esac
    run_dnf install gcc make kernel-headers || return 1
    run_dnf install "$kernel_package-devel-$1" && return 0
    echo "The headers of $1 are no longer published, so the current kernel is installed."
    run_dnf upgrade "$kernel_package*" && run_dnf install "$kernel_package-devel"
}

add_repository() {
    release=${1#rhel}
    case $2-$release in
    ol-*) epel=oracle-epel-release-el$release builder=ol${release}_codeready_builder ;;
    *-8) epel=epel-release builder=powertools ;;
    *) epel=epel-release builder=crb ;;
    esac
    run_dnf install dnf-plugins-core "$epel" &&
        run_dnf config-manager --set-enabled "$builder" &&
        run_dnf config-manager --add-repo "${REPOSITORY:?}/$1/${ARCH:?}/cuda-$1.repo"
}

remove_driver() {
    run_dnf remove 'nvidia-driver*' 'nvidia-open*' 'kmod-nvidia*' 'cuda-drivers*' 'nvidia-fabric*' &&
        run_dnf module reset nvidia-driver
}

install_driver() {
    run_dnf module reset nvidia-driver || return 1
    if [ "$2" = open ]; then
        run_dnf module enable "nvidia-driver:$1-open" && run_dnf install nvidia-open
    else
        run_dnf module enable "nvidia-driver:$1-dkms" && run_dnf install cuda-drivers
    fi
}

install_fabric_manager() {
    package=nvidia-fabricmanager
    [ "${1%%.*}" -ge 580 ] || package=nvidia-fabric-manager
    run_dnf install --allowerasing "$package-$1"
}

install_compiler() {
    run_dnf install gcc-c++ python3-devel
}

install_container_engine() {
    run_dnf install podman
}

install_container_toolkit() {
    run_dnf install dnf-plugins-core &&
        run_dnf config-manager --add-repo "${TOOLKIT:?}/stable/rpm/nvidia-container-toolkit.repo" &&
        run_dnf install nvidia-container-toolkit
}

install_packages() {
    run_dnf install "$@"
}

rebuild_initramfs() {
    if command -v dracut >/dev/null; then
        dracut --force --regenerate-all
    fi
}
