#!/bin/sh
# Gives the timer of a warm machine a new deadline, unless it has gone off. Argument: that deadline.
set -eu
cd /etc/gpuflow
before=$(cat deadline)
echo "$1" >deadline.new
mv deadline.new deadline
# Asked afterwards, so that the timer cannot go off in between.
if [ -e signals/done ] || [ "$(date +%s)" -ge "$before" ]; then
    touch signals/done
    echo "It has begun to end itself."
    exit 1
fi
