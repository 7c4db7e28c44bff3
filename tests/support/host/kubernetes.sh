#!/bin/sh
# The first process of a one-node Kubernetes, in its own namespaces. Arguments: the folder that has
# its settings, and its address.
set -eu
cd "$1"
hostname node
mount --make-rprivate /
mount -t proc proc /proc
for folder in /run /var/lib /var/log; do mount -t tmpfs tmpfs "$folder"; done

# The kubelet would write kernel settings. It finds them as it wants them, and can change none.
# Only those of this network namespace stay open.
mkdir net && mount --bind /proc/sys/net net
mount --bind -o ro /proc/sys /proc/sys
[ ! -w /proc/sys/vm/swappiness ] || exit 1
mount --move net /proc/sys/net
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=$(mktemp -p /run) && echo "${setting#*=}" >"$file"
    [ ! -e "/proc/sys/${setting%=*}" ] || mount --bind "$file" "/proc/sys/${setting%=*}"
done
mount --make-rshared /

# Pods are on the same network as the node.
ip link add pods type bridge
ip address flush dev eth7
ip link set eth7 master pods
ip address add "$2/24" dev pods
ip link set pods address 02:00:00:00:00:01 up

start() { "$@" >"$1.log" 2>&1 & }
start etcd --data-dir /run/etcd --unsafe-no-fsync
start containerd --config containerd.toml
start kube-apiserver --etcd-servers=http://127.0.0.1:2379 --advertise-address="$2" \
    --tls-cert-file=server.pem --tls-private-key-file=server.pem --token-auth-file=tokens.csv \
    --authorization-mode=RBAC --service-cluster-ip-range=198.19.255.0/24 \
    --service-account-issuer=test --service-account-key-file=signing.pem \
    --service-account-signing-key-file=signing.pem --kubelet-preferred-address-types=InternalIP
until kubectl --kubeconfig=admin get --raw=/readyz >/dev/null 2>&1; do sleep 0.3; done
start kube-controller-manager --kubeconfig=admin --leader-elect=false --secure-port=0 \
    --root-ca-file=authority.pem
start kube-scheduler --kubeconfig=admin --leader-elect=false --secure-port=0
start kubelet --kubeconfig=admin --config=kubelet.json --root-dir="$1/kubelet" --node-ip="$2" \
    --cert-dir=/run/kubelet
start coredns -conf Corefile
wait
