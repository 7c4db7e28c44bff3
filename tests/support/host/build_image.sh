#!/bin/sh
# Builds what the booting test hosts are made of: a bare Debian, the packages and the wheels that
# they will ask for. Arguments: the folder for all that, and the tests' Python.
set -eu
image=$(realpath -m "$1")
rm -rf "$image"
mkdir -p "$image/debs"
fetch="apt-get install -qq --download-only --no-install-recommends build-essential python3-dev"
# shellcheck disable=SC2016 # mmdebstrap gives each hook the new root as $1.
mmdebstrap --quiet --variant=minbase \
    --include=systemd,systemd-sysv,dbus,openssh-server,sudo,cloud-init,iproute2,ca-certificates,curl \
    --customize-hook='rm -f "$1"/var/cache/apt/archives/*.deb; chroot "$1" '"$fetch" \
    --customize-hook='mv "$1"/var/cache/apt/archives/*.deb '"'$image/debs'" \
    bookworm "$image/root"
"$2" -m pip download --quiet --dest "$image/wheels" --constraint constraints.txt \
    --python-version 3.11 --only-binary :all: torch numpy
touch "$image/built"
