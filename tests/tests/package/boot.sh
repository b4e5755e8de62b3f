# Makes the lab's node look like a Debian machine with nothing installed, and becomes its systemd.
# It starts as process 1 of new PID, mount, UTS and IPC namespaces.
# Arguments: the machine's cgroup, the directory that it sees as /mnt, and the checkout.
set -euo pipefail
cgroup=$1 share=$2 checkout=$3
umask 022

# Until /proc is replaced, it gives this process's id as the tests know it.
read -r pid _ </proc/self/stat
echo 0 >"$cgroup/cgroup.procs"
cd /

# Whatever is written from here on is in memory. /etc and /run are the node's own already.
mount -o remount,bind,ro /
mount -t tmpfs tmpfs "$checkout"
mount --bind -o ro "$share" /mnt
mkdir -p /run/.usr/{upper,work}
mount -t overlay -o lowerdir=/usr,upperdir=/run/.usr/upper,workdir=/run/.usr/work overlay /usr
for directory in /home /root /srv /var/{cache,lib,log} /{etc,lib}/systemd/system; do
    mount -t tmpfs -o mode=755 tmpfs "$directory"
done
mount -t tmpfs tmpfs /tmp
mount -t tmpfs tmpfs /var/tmp
rm -rf /usr/{,local/}bin/evalguard /etc/{evalguard,docker,gshadow,subuid,subgid}
# Container images often keep dpkg from installing manuals, and services from starting.
rm -f /etc/dpkg/dpkg.cfg.d/* /usr/sbin/policy-rc.d

# systemd must find no device and no setting of the real machine that it could change.
umount --recursive /sys
mount -t sysfs -o ro sysfs /sys
mount -t proc proc /proc
mount --bind -o ro /proc/sys /proc/sys
mkdir /run/.dev
mount -t tmpfs -o mode=755 tmpfs /run/.dev
cp -a /dev/{null,zero,full,random,urandom,tty} /run/.dev
mount --move /run/.dev /dev
mkdir /dev/{pts,shm}
mount -t devpts -o newinstance,ptmxmode=666 devpts /dev/pts
ln -s pts/ptmx /dev/ptmx
for target in sysinit basic multi-user shutdown; do
    echo '[Unit]' >/lib/systemd/system/$target.target
done

# dpkg knows only of what the package depends on.
mkdir -p /var/lib/dpkg/{info,updates} /var/{lib/apt/lists,cache/apt/archives}/partial /var/log/apt
for package in ca-certificates init-system-helpers; do
    printf '%s\n' "Package: $package" 'Status: install ok installed' 'Version: 1' 'Architecture: all' \
        'Maintainer: Debian' 'Description: on the machine already' '' >>/var/lib/dpkg/status
    printf '%s\n' /. /{etc,lib,usr} /lib/systemd{,/system} /usr/{bin,share} >/var/lib/dpkg/info/$package.list
done

rm -f /etc/hostname
echo localhost >/etc/hostname
hostname localhost
printf '%s\n' root:x:0:0::/root:/bin/bash alice:x:1000:1000::/home/alice:/bin/bash \
    nobody:x:65534:65534::/nonexistent:/bin/false >/etc/passwd
printf '%s\n' root:x:0: alice:x:1000: nogroup:x:65534: >/etc/group
printf '%s:*:20000::::::\n' root alice nobody >/etc/shadow
printf '%s\n' 'passwd: files systemd' 'group: files systemd' 'hosts: files dns' >/etc/nsswitch.conf
printf '%s\n' "Defaults env_reset, secure_path=$PATH" 'root,alice ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers
mkdir -p /{root,home/alice}/work
chown -R alice: /home/alice
chmod 700 /root /home/alice

echo "pid $pid."
exec env -i PATH="$PATH" container=lab SYSTEMD_GENERATOR_PATH=/nonexistent \
    SYSTEMD_UNIT_PATH=/run/systemd/transient:/etc/systemd/system:/lib/systemd/system \
    setpriv --bounding-set=-sys_module,-sys_time,-sys_boot unshare --cgroup sh -ec '
        mount -t cgroup2 cgroup2 /sys/fs/cgroup
        exec /lib/systemd/systemd --unit=multi-user.target --log-target=null --show-status=no'
