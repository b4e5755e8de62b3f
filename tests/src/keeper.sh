# Waits for the end of its input, then removes the lab. Arguments: the lab's cgroup and directory.
trap '' HUP INT QUIT TERM
extra=$(cat)

remove_cgroup() {
    for _ in $(seq 600); do
        [ -d "$1" ] || return 0
        [ -e "$1/cgroup.kill" ] && echo 1 >"$1/cgroup.kill"
        find "$1" -depth -type d -exec rmdir {} + 2>/dev/null || sleep 0.05
    done
    echo "the lab's cgroup $1 could not be removed" >&2
}

remove_cgroup "$1"
# Container runtimes repeat the cgroup in each version 1 hierarchy.
for twin in /sys/fs/cgroup/*/"${1##*/}"; do remove_cgroup "$twin"; done
eval "$extra"
# Logs are append-only.
rm -rf --one-file-system "$2" 2>/dev/null || {
    chattr -R -f -a -i "$2"
    rm -rf --one-file-system "$2"
}
