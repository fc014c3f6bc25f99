#!/busybox sh
# This script is the guest's first process. It mounts the host's files as the root, then runs job.sh.
# If the script fails, the kernel panics, and QEMU exits.
set -eu
/busybox mkdir -p /bin /host /memory /new
/busybox --install -s /bin
export PATH=/bin
. /settings

echo "eniac-vm: booted Linux $(uname -r)"
case $(uname -r) in
"$linux".*) ;;
*) echo "eniac-vm: expected Linux $linux" && exit 1 ;;
esac

for module in /modules/*.ko; do
    insmod "$module"
done

# The host's files are read-only. Writes go to the guest's memory.
mount -t virtiofs -o ro host /host
mount -t tmpfs tmpfs /memory
mkdir /memory/upper /memory/work
mount -t overlay -o "lowerdir=/host$root",upperdir=/memory/upper,workdir=/memory/work overlay /new

mount -t proc proc /new/proc
mount -t sysfs sysfs /new/sys
mount -t bpf bpf /new/sys/fs/bpf
mount -t devtmpfs devtmpfs /new/dev
mkdir /new/dev/pts /new/dev/shm
mount -t devpts devpts /new/dev/pts
mount -t tmpfs tmpfs /new/dev/shm
ln -s /proc/self/fd /new/dev/fd
ln -s fd/0 /new/dev/stdin
ln -s fd/1 /new/dev/stdout
ln -s fd/2 /new/dev/stderr
mount -t tmpfs -o mode=755 tmpfs /new/run
mkdir /new/run/lock
mount -t tmpfs tmpfs /new/tmp

eval "set -- $keep"
for path; do
    [ -e "/new$path" ] || { mkdir -p "/new$path" && mount -o bind "/host$path" "/new$path"; }
done

# From here on the kernel loads modules on demand, with the new root's modprobe.
mkdir -p "/new/lib/modules/$(uname -r)"
mount -o bind "/host$modules" "/new/lib/modules/$(uname -r)"

mkdir /new/run/vm
cp /busybox /job.sh /settings /new/run/vm
exec switch_root /new /bin/sh /run/vm/job.sh
