# join.sh CGROUP COMMAND...: runs the command in that cgroup of each hierarchy.
set -eu
for hierarchy in $(findmnt --raw --noheadings --types cgroup,cgroup2 --output TARGET); do
  # Where systemd keeps processes of its own, the cgroup above may hold none.
  home=$hierarchy$1
  [ ! -d "$home/init.scope" ] || home=$home/init.scope
  echo $$ >"$home/cgroup.procs"
done
exec "${@:2}"
