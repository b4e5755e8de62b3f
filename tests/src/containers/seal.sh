#!/bin/bash
# seal.sh DIRECTORY CGROUP [NETWORK-NAMESPACE]
# Holds a seal until standard input closes, as it does when a test is killed, and then removes it.
set -euo pipefail
dir=$1 cgroup=$2 network=${3-}

if [ $$ != 1 ]; then
  mapfile -t hierarchies < <(findmnt --raw --noheadings --types cgroup,cgroup2 --output TARGET)
  remove() {
    for hierarchy in "${hierarchies[@]}"; do
      [ ! -d "$hierarchy$cgroup" ] || find "$hierarchy$cgroup" -depth -type d -delete
    done
    # Logs are append-only.
    rm -rf "$dir" 2>/dev/null || { chattr -R -f -a "$dir" || true; rm -rf "$dir"; }
  }
  trap remove EXIT
  for hierarchy in "${hierarchies[@]}"; do
    mkdir -p "$hierarchy$cgroup"
    for file in cpuset.cpus cpuset.mems; do
      [ ! -e "$hierarchy/$file" ] || cat "$hierarchy/$file" >"$hierarchy$cgroup/$file"
    done
  done
  enter=(unshare --net)
  [ -z "$network" ] || enter=(nsenter --net="$network" unshare)
  "${enter[@]}" --mount --uts --ipc --pid --fork --kill-child bash "$0" "$@"
  exit
fi

# Until /proc is replaced, it gives this process's id as the machine knows it.
read -r pid _ </proc/self/stat
mount -t proc proc /proc
hostname lab
ip link set lo up

mkdir "$dir"/.{lib,log,etc,etc.work,sysctl}
mount -t tmpfs -o mode=755 tmpfs /run
mount -t tmpfs -o mode=755 tmpfs /opt
mount --bind "$dir/.lib" /var/lib
mount --bind "$dir/.log" /var/log
mount -t overlay -o "lowerdir=/etc,upperdir=$dir/.etc,workdir=$dir/.etc.work" overlay /etc
rm -rf /etc/resolv.conf /etc/hosts /etc/docker /etc/containerd /etc/evalguard
echo 'nameserver 127.0.0.1' >/etc/resolv.conf
echo '127.0.0.1 localhost lab' >/etc/hosts

# This network namespace's own sysfs, with the machine's cgroup mounts carried over.
mkdir /run/cgroup
mount --rbind /sys/fs/cgroup /run/cgroup
umount --recursive /sys
mount -t sysfs -o ro sysfs /sys
mount --move /run/cgroup /sys/fs/cgroup

# Only net.* belongs to the namespace. The kubelet and dockerd set some of the machine's own
# settings, so they find plain files there.
mount --bind /proc/sys /proc/sys
mount --bind /proc/sys/net /proc/sys/net
mount -o remount,bind,ro /proc/sys
for key in vm/{overcommit_memory,panic_on_oom} kernel/{panic,panic_on_oops,keys/root_max{keys,bytes}}; do
  copy=$dir/.sysctl/${key//\//.}
  cat "/proc/sys/$key" >"$copy"
  mount --bind "$copy" "/proc/sys/$key"
done

# These are new peer groups: unshare has already cut the link to the machine's mounts.
mount --make-rshared /
echo "$pid"
# As process 1, bash reaps orphans while it waits, and takes every other process with it.
while read -r _; do :; done
