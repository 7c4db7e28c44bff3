#!/bin/sh
# Ends an EC2 instance, which is set to terminate or to stop on shutdown. `halt` would leave it billing.
# Argument: `now` or `keep`, or `check` to see only that it could.
set -u
PATH=$PATH:/usr/sbin:/sbin
command -v poweroff >/dev/null || {
    echo "It has no poweroff command."
    exit 1
}
[ "$1" != check ] || exit 0
poweroff
# If a job that hangs has held the shutdown up.
sleep 120
poweroff --force
