# Lays out the package under ROOT, packs it into OUT, and prints its path. It starts in the workspace.
# Arguments: ROOT BINARY OUT [NOTICES]
set -euo pipefail
umask 022
root=$1 binary=$2 out=$3 notices=${4-}
doc=$root/usr/share/doc/evalguard man=$root/usr/share/man/man1

# put DIRECTORY FILE...
put() { install -D --mode=644 --target-directory="$root/$1" "${@:2}"; }
completions() { "$binary" completions "$1" | install -D --mode=644 /dev/stdin "$root/usr/share/$2"; }

chmod 755 "$root"
install -D "$binary" "$root/usr/bin/evalguard"
put lib/systemd/system deploy/systemd/evalguard.service
put etc/evalguard xtask/src/dist/debian/agent.toml
mkdir "$root/etc/evalguard/policies"
put usr/share/evalguard policies/schema.json
put usr/share/evalguard/presets policies/presets/*
put usr/share/evalguard/examples policies/examples/*
put usr/share/doc/evalguard README.md SECURITY.md CHANGELOG.md ${notices:+"$notices"}
put usr/share/doc/evalguard/docs docs/*
install --mode=644 LICENSE "$doc/copyright"
# The manual links to these.
ln -s copyright "$doc/LICENSE"
ln -s ../../evalguard "$doc/policies"

completions bash bash-completion/completions/evalguard
completions zsh zsh/vendor-completions/_evalguard
completions fish fish/vendor_completions.d/evalguard.fish
mkdir -p "$man"
"$binary" man "$man"
gzip -9 --no-name "$man"/*

# To dpkg, 1.0.0~rc.1 comes before 1.0.0.
version=$("$binary" --version | cut -d' ' -f2 | tr - '~')
architecture=$(dpkg --print-architecture)
size=$(du -sk --apparent-size "$root" | cut -f1)
sums=$(cd "$root" && find lib usr -type f -print0 | sort -z | xargs -0 md5sum)
install -D --target-directory="$root/DEBIAN" xtask/src/dist/debian/{postinst,prerm,postrm}
echo "$sums" >"$root/DEBIAN/md5sums"
echo /etc/evalguard/agent.toml >"$root/DEBIAN/conffiles"
cat >"$root/DEBIAN/control" <<END
Package: evalguard
Version: $version
Architecture: $architecture
Maintainer: The evalguard project
Installed-Size: $size
Depends: ca-certificates, init-system-helpers
Section: net
Priority: optional
Description: egress enforcer for AI evaluation jobs
 Limits a command, cgroup or container to listed hosts with eBPF, checks its
 HTTP requests, keeps real credentials out of it, and writes every attempt to
 a signed log. It needs Linux 6.1 or later.
END

package=$out/evalguard_${version}_$architecture.deb
dpkg-deb --root-owner-group --build "$root" "$package" >/dev/null
echo "$package"
