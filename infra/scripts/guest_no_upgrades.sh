#!/bin/sh
# An unattended upgrade could replace the driver's libraries, or restart services, under a job.
if [ -d /etc/apt/apt.conf.d ]; then
    echo 'APT::Periodic::Enable "0";' >/etc/apt/apt.conf.d/zz-gpuflow
fi
