#!/busybox sh
# The guest's first process. It reports the script's exit status on the second serial port.
set -e
/busybox mkdir /bin /host /layer /new
/busybox --install -s /bin
for module in /modules/*; do insmod "$module"; done
mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 host /host
mount -t tmpfs tmpfs /layer
mkdir /layer/upper /layer/work
mount -t overlay -o lowerdir=/host,upperdir=/layer/upper,workdir=/layer/work overlay /new
mount -t proc proc /new/proc
mount -t sysfs sysfs /new/sys
mount -t cgroup2 cgroup2 /new/sys/fs/cgroup
mount -t devtmpfs devtmpfs /new/dev
mkdir /new/dev/pts /new/dev/shm
mount -t devpts devpts /new/dev/pts
ln -s /proc/self/fd /new/dev/fd
for directory in dev/shm run var/tmp; do mount -t tmpfs tmpfs /new/$directory; done
cp /busybox /script /new/run
stty -onlcr
exec switch_root /new /bin/sh -c 'sh /run/script </dev/null 2>&1; echo $? >/dev/ttyS1; exec /run/busybox reboot -f'
