#!/bin/sh
# Waits until Oracle's cloud agent has set up the RDMA interfaces and had them authenticated.
# Argument: for how many seconds.
set -u
deadline=$(($(date +%s) + $1))

is_done() { grep -qs '"state": *"COMPLETED"' "$@"; }

until cd /var/run/oci-hpc 2>/dev/null && is_done oci-hpc-*-configure.json &&
    is_done oci-rdma-authentication.json; do
    [ "$(date +%s)" -lt "$deadline" ] || exit 1
    sleep 1
done
