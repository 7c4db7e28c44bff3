#!/bin/sh
# Runs one step of a driver plan, as root, with the package steps of driver_apt.sh or driver_dnf.sh.
# Arguments: the step, then its own.
set -u
PATH=$PATH:/usr/sbin:/sbin
REPOSITORY=https://developer.download.nvidia.com/compute/cuda/repos
ARCH=$(uname -m | sed 's/aarch64/sbsa/')
TOOLKIT=https://nvidia.github.io/libnvidia-container
export REPOSITORY ARCH TOOLKIT
kernel=$(cat /proc/sys/kernel/osrelease)

has_module() {
    find "/lib/modules/$kernel/" -name 'nvidia.ko*' -o -name 'nvidia-current*.ko*' | grep -q .
}

# A module must be built with its kernel's own compiler, which on UEK is not the system's.
use_kernels_compiler() {
    major=$(sed -n 's/^CONFIG_CC_VERSION_TEXT="gcc (GCC) \([0-9]*\).*/\1/p' \
        "/lib/modules/$kernel/build/.config" 2>/dev/null)
    if [ -d "/opt/rh/gcc-toolset-$major/root/usr/bin" ]; then
        PATH=/opt/rh/gcc-toolset-$major/root/usr/bin:$PATH
    fi
}

show_build_log() {
    find /var/lib/dkms/nvidia* -name make.log -mmin -120 2>/dev/null | while read -r log; do
        echo "The end of $log:"
        tail -n 25 "$log"
    done
}

# Installers report success even when the build has failed, so only the module's file counts.
build_module() {
    has_module || dkms autoinstall -k "$kernel"
    has_module && return 0
    echo "The NVIDIA module could not be built for the kernel $kernel."
    show_build_log
    return 1
}

block_nouveau() {
    mkdir -p /etc/modprobe.d &&
        printf 'blacklist nouveau\noptions nouveau modeset=0\n' >/etc/modprobe.d/gpuflow-nouveau.conf &&
        rebuild_initramfs && return 0
    # Left in place, the file would make the next probe think that this step is done.
    rm -f /etc/modprobe.d/gpuflow-nouveau.conf
    return 1
}

add_subnet_manager() {
    install_packages nvlsm infiniband-diags || return 1
    mkdir -p /etc/modules-load.d && echo ib_umad >/etc/modules-load.d/gpuflow-ib-umad.conf &&
        modprobe ib_umad
}

add_container_toolkit() {
    command -v nvidia-ctk >/dev/null || install_container_toolkit || return 1
    if [ "$1" = podman ]; then
        nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml
    elif [ -z "$(docker ps --quiet)" ]; then
        # Docker looks for the toolkit only as it starts.
        systemctl restart docker.service
    else
        echo "Docker has to be restarted to use the GPUs, which would stop its containers."
        return 1
    fi
}

run_step() {
    step=$1
    shift
    # A new machine is still setting up its package sources. Its errors are not ours to judge.
    if command -v cloud-init >/dev/null; then
        timeout "${LOCK_SECONDS:?}" cloud-init status --wait >/dev/null
    fi
    use_kernels_compiler
    case $step in
    compiler) install_compiler ;;
    container-engine) install_container_engine ;;
    container-toolkit) add_container_toolkit "$@" ;;
    headers) install_headers "$kernel" ;;
    repository) add_repository "$@" ;;
    remove-driver) remove_driver ;;
    driver) install_driver "$@" || { show_build_log && return 1; } ;;
    module) build_module ;;
    nouveau) block_nouveau ;;
    fabric-manager) install_fabric_manager "$@" && systemctl enable nvidia-fabricmanager ;;
    subnet-manager) add_subnet_manager ;;
    start-fabric-manager) systemctl enable --now nvidia-fabricmanager ;;
    *) echo "Unknown step: $step" && return 1 ;;
    esac
}

# Through a file, so that a broken connection cannot end a package manager half way.
log=$(mktemp) || exit 1
(run_step "$@") </dev/null >"$log" 2>&1
code=$?
tail -n 60 "$log"
rm -f "$log"
exit "$code"
