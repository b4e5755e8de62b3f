#!/bin/bash
# seal.sh DIRECTORY CGROUP DRIVER CGROUP-TYPES NETWORK-NAMESPACE
# Holds a seal until standard input closes, as it does when a test is killed, and then removes it.
set -euo pipefail
dir=$1 cgroup=$2 driver=$3 types=$4 network=$5
mapfile -t hierarchies < <(findmnt --raw --noheadings --types cgroup,cgroup2 --output TARGET)

if [ $$ != 1 ]; then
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
  enter=(nsenter --net="$network" unshare --mount --uts --ipc --pid --fork --kill-child)
  # systemd manages all of the cgroups that it sees, so it sees only the seal's.
  [ "$driver" != systemd ] || enter=(bash "$dir/.join.sh" "$cgroup" "${enter[@]}" --cgroup)
  # unshare complains when its child is killed.
  "${enter[@]}" bash "$0" "$@" 3>&2 2>/dev/null &
  exec >&-
  while read -r _; do :; done
  # The death of process 1 takes every other process with it.
  kill -KILL $(cat /proc/$!/task/$!/children 2>/dev/null) 2>/dev/null || true
  wait $! 2>/dev/null || true
  exit
fi

exec 2>&3 3>&-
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
if [ "$driver" = systemd ]; then
  mount -t tmpfs -o mode=755 tmpfs /run/cgroup
  findmnt --raw --noheadings --types "$types" --output TARGET,FSTYPE,FS-OPTIONS | while read -r at type options; do
    [ "$types" != cgroup2 ] || at=/sys/fs/cgroup
    mount --mkdir -t "$type" -o "$options" "$type" "/run/cgroup${at#/sys/fs/cgroup}"
  done
else
  mount --rbind /sys/fs/cgroup /run/cgroup
fi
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

if [ "$driver" = systemd ]; then
  # It would also write to the console, and fill /dev.
  mount --mkdir -t tmpfs -o mode=755 tmpfs /run/dev
  cp --archive /dev/{null,zero,full,random,urandom,tty,kmsg} /run/dev
  mount --move /run/dev /dev
  mkdir /run/units
  printf '[Unit]\nDefaultDependencies=no\n' >/run/units/default.target
fi

# These are new peer groups: unshare has already cut the link to the machine's mounts.
mount --make-rshared /
echo "$pid"
# With no units and no generators, all that systemd does is make cgroups for those who ask.
[ "$driver" != systemd ] || exec env --ignore-environment container=lab SYSTEMD_UNIT_PATH=/run/systemd/transient:/run/units \
  SYSTEMD_GENERATOR_PATH=/run/none SYSTEMD_ENVIRONMENT_GENERATOR_PATH=/run/none /lib/systemd/systemd --log-target=null
# As process 1, bash reaps orphans while it waits.
while sleep infinity; do :; done
