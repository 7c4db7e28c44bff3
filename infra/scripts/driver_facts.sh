#!/bin/sh
# Prints what decides a node's driver plan, as key=value lines. Changes nothing, and needs no root.
set -u
PATH=$PATH:/usr/sbin:/sbin

# Prints the name of each installed package.
packages() {
    if [ "$family" = rpm ]; then
        rpm -qa --queryformat '%{NAME}\n'
    else
        dpkg-query --show --showformat '${db:Status-Status} ${Package}\n' | sed -n 's/^installed //p'
    fi 2>/dev/null
}

main() {
    # shellcheck source=/dev/null
    . /etc/os-release
    case " ${ID:-} ${ID_LIKE:-} " in
    *" debian "* | *" ubuntu "*) family=deb ;;
    *) family=rpm ;;
    esac
    kernel=$(cat /proc/sys/kernel/osrelease)
    echo "system=${ID:-unknown}"
    echo "version=${VERSION_ID:-}"
    echo "kernel=$kernel"
    # Of the same flavour: Oracle Linux keeps UEK and Red Hat kernels side by side.
    case $kernel in
    *uek*) flavour='uek' ;;
    *.el[0-9]*) flavour='\.el[0-9_]*\.' ;;
    *) flavour="-${kernel##*-}\$" ;;
    esac
    echo "newest_kernel=$(find /boot -name 'vmlinuz-*' 2>/dev/null | sed 's/.*vmlinuz-//' |
        grep -e "$flavour" | sort -V | tail -n 1)"
    [ -e "/lib/modules/$kernel/build/Makefile" ] && echo "headers=1"
    find "/lib/modules/$kernel/" -name 'nvidia.ko*' -o -name 'nvidia-current*.ko*' 2>/dev/null |
        grep -q . && echo "module=1"

    gpus=""
    for device in /sys/bus/pci/devices/*; do
        [ "$(cat "$device/vendor" 2>/dev/null)" = 0x10de ] || continue
        case $(cat "$device/class") in
        0x030[02]*) gpus="$gpus $(cat "$device/device")" ;;
        0x0680*) echo "nvswitch=1" ;;
        esac
    done
    echo "gpus=$gpus"
    [ -d /sys/module/nouveau ] && echo "nouveau=1"
    [ -d /sys/module/nvidia ] && echo "loaded=1"
    grep -qs '^blacklist nouveau' /etc/modprobe.d/gpuflow-nouveau.conf && echo "nouveau_blocked=1"
    od -An -tu1 -j4 /sys/firmware/efi/efivars/SecureBoot-* 2>/dev/null | grep -qw 1 &&
        echo "secure_boot=1"

    echo "installed=$(find /usr/lib64/ /usr/lib/*-linux-gnu/ -maxdepth 3 -name 'libnvidia-ml.so.*.*' \
        2>/dev/null | sed 's/.*\.so\.//' | sort -V | tail -n 1)"
    packages | grep -q 'nvidia.*-open' && echo "open_module=1"
    listed=$(timeout 100 nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>&1)
    echo "smi_exit=$?"
    echo "smi_output=$(echo "$listed" | head -n 1)"
    echo "fabric_manager=$(nv-fabricmanager --version 2>/dev/null | grep -Eo '[0-9]+(\.[0-9]+)+' | head -n 1)"
    systemctl is-active --quiet nvidia-fabricmanager 2>/dev/null && echo "fabric_manager_active=1"
    # With a fabric that is not up, this fails with 802.
    starts='import ctypes, sys; sys.exit(ctypes.CDLL("libcuda.so.1").cuInit(0) != 0)'
    [ "$(echo "$gpus" | wc -w)" -ge 8 ] && timeout 100 python3 -c "$starts" 2>/dev/null &&
        echo "cuda_starts=1"
    return 0
}

main </dev/null
