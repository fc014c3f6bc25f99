# This script is PID 1 of a Kubernetes node. Killing it removes the node's pods and mounts.
# It keeps the /run and /sys/fs/bpf of the lab's node, so that `eniac-sim exec` sees the agent's socket and pins.
set -euo pipefail
echo "$NAME" >/proc/sys/kernel/hostname
scratch=$FOLDER/scratch
mount -t tmpfs tmpfs "$scratch"

# kubelet requires these sysctl values, but they apply to the whole machine. Plain files with the values are
# mounted over them, and the rest of /proc/sys, except net, is read-only.
mount --bind /proc/sys /proc/sys
mount --bind /proc/sys/net /proc/sys/net
mount -o remount,bind,ro /proc/sys
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    name=${setting%=*}
    echo "${setting#*=}" >"$scratch/${name##*/}"
    [[ ! -e /proc/sys/$name ]] || mount --bind "$scratch/${name##*/}" "/proc/sys/$name"
done

if [[ $(wc -l </proc/self/cgroup) == 1 ]]; then
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
    # In cgroup v2, only a cgroup without processes can enable controllers for its children.
    mkdir /sys/fs/cgroup/init
    for process in $(</sys/fs/cgroup/cgroup.procs); do
        [[ $process == 0 ]] || echo "$process" >/sys/fs/cgroup/init/cgroup.procs
    done
    sed 's/[a-z_]\+/+&/g' /sys/fs/cgroup/cgroup.controllers >/sys/fs/cgroup/cgroup.subtree_control
else
    mount -t tmpfs tmpfs /sys/fs/cgroup
    while IFS=: read -r _ controllers _; do
        folder=/sys/fs/cgroup/${controllers#name=}
        case $controllers in
        '') mount --mkdir -t cgroup2 cgroup2 /sys/fs/cgroup/unified ;;
        name=*) mount --mkdir -t cgroup -o "none,$controllers" cgroup "$folder" ;;
        *) mount --mkdir -t cgroup -o "$controllers" cgroup "$folder" ;;
        esac
    done </proc/self/cgroup
fi

for folder in etc opt; do
    mkdir "$scratch/$folder" "$scratch/$folder.work"
    mount -t overlay -o "lowerdir=/$folder,upperdir=$scratch/$folder,workdir=$scratch/$folder.work" overlay "/$folder"
done
mount -t tmpfs tmpfs /var/lib
mount -t tmpfs tmpfs /run/netns
mount --mkdir --bind "$STATE" /var/lib/eniac
# A pod always gets the real machine's sysfs, so the agent's pod mounts the simulated devices from here.
mount --mkdir --bind "$SYSFS" /var/lib/simulator/sysfs
mount --mkdir --bind "$DRIVERS" /var/lib/simulator/drivers
mount --mkdir --bind "$CNI_PROGRAMS" /opt/cni/bin
mount --mkdir --bind "$CNI_CONFIGS" /etc/cni/net.d
mount --make-rshared /

containerd --config "$FOLDER/containerd.toml" &>/var/log/containerd.log &
until [[ -S /run/containerd/containerd.sock ]]; do
    kill -0 $! || { cat /var/log/containerd.log; exit 1; }
    sleep 0.1
done
while read -r name file; do
    ctr --namespace k8s.io images import --base-name "$name" "$file"
done <"$FOLDER/images"

kubelet --config "$FOLDER/kubelet.json" --kubeconfig "$KUBECONFIG" --node-ip "$NODE_IPS" --node-labels "$LABELS" \
    &>/var/log/kubelet.log &
# Wait for the Node, because kube-proxy backs off for seconds if it starts before its Node exists.
until kubectl get node "$NAME" &>/dev/null; do
    kill -0 $! || { cat /var/log/kubelet.log; exit 1; }
    sleep 0.5
done
# As on EKS, kube-proxy gets no cluster CIDR. It must not resize the conntrack table, whose size applies to
# the whole machine.
kube-proxy --kubeconfig "$KUBECONFIG" --proxy-mode "$PROXY_MODE" --conntrack-max-per-core 0 --oom-score-adj 0 \
    &>/var/log/kube-proxy.log &
wait -n || tail -n 12 /var/log/{containerd,kubelet,kube-proxy}.log
