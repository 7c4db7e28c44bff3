#!/bin/sh
# Mounts an EC2 instance's own NVMe disks at $MOUNT, striped if there are several.
set -eu
# A Deep Learning AMI has a service that takes those disks, and may still be at it.
if systemctl is-enabled dlami-nvme.service >/dev/null 2>&1; then
    for _ in $(seq 120); do
        if mountpoint -q /opt/dlami/nvme; then
            chmod 1777 /opt/dlami/nvme
            exec ln -s /opt/dlami/nvme "${MOUNT:?}"
        fi
        sleep 1
    done
fi
disks=$(readlink -e /dev/disk/by-id/nvme-Amazon_EC2_NVMe_Instance_Storage_* | sort -u)
# shellcheck disable=SC2086 # A word per disk.
set -- $disks
device=${1:?This machine has no instance store}
if [ $# -gt 1 ]; then
    device=/dev/md0
    mdadm --create "$device" --run --level=0 --raid-devices=$# "$@"
fi
mkfs.ext4 -q -F -L gpuflow -E nodiscard "$device"
mkdir -p "${MOUNT:?}"
# By label, as both disks and arrays may be numbered anew at a reboot.
echo "LABEL=gpuflow $MOUNT ext4 defaults,noatime,nofail 0 0" >>/etc/fstab
mount "$device" "$MOUNT"
chmod 1777 "$MOUNT"
