#!/bin/sh
# Has the program in $ENDER end this machine at $DEADLINE, in seconds since 1970, or as soon as
# the runner has said that its work is done.
# A service that compares clocks, unlike `shutdown +N`, also works after a reboot.
set -eu
# GCP runs this at every boot.
[ ! -e /etc/systemd/system/gpuflow-deadline.service ] || exit 0
mkdir -p /etc/gpuflow/signals
printf '%s' "${ENDER:?}" >/etc/gpuflow/end
echo "${DEADLINE:?}" >/etc/gpuflow/deadline
cat >/etc/gpuflow/timer <<'END'
#!/bin/sh
while [ "$(date +%s)" -lt "$(cat /etc/gpuflow/deadline)" ] && [ ! -e /etc/gpuflow/signals/done ]; do
    sleep 1
done
while :; do
    timeout 300 /etc/gpuflow/end now
    sleep 30
done
END
chmod 755 /etc/gpuflow/end /etc/gpuflow/timer
cat >/etc/systemd/system/gpuflow-deadline.service <<'END'
[Unit]
Description=End this machine at its deadline
StartLimitIntervalSec=0

[Service]
ExecStart=/bin/sh /etc/gpuflow/timer
Restart=always
RestartSec=5
OOMScoreAdjust=-1000

[Install]
WantedBy=multi-user.target
END
systemctl daemon-reload
systemctl enable --now gpuflow-deadline.service
