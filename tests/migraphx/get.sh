#!/usr/bin/env bash
# Unpacks Debian's MIGraphX into the folder $1. It installs nothing, and needs neither root nor a GPU.
#
# The package needs a newer C library than most systems have, so that is unpacked too, and
# "$1/run PROGRAM" starts a program under its loader.
set -euo pipefail
. /etc/os-release
key=/usr/share/keyrings/debian-archive-keyring.gpg
if [ "$ID" != debian ] || [ "$(uname -m)" != x86_64 ] || [ ! -e $key ]; then
    echo "MIGraphX's package is for Debian on x86-64." >&2
    exit 1
fi
mkdir -p "$1/apt/lists/partial"
cd "$1"

# apt gets a state of its own here, with the system's mirror and the suite that has the package.
mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' \
    "Release: $VERSION_CODENAME" 'Created-By: Packages' | sed -n 1p)
echo "deb [signed-by=$key] $mirror ${SUITE:-sid} main" > apt/sources.list
: > apt/status
own=(-o "Dir::Etc::sourcelist=$PWD/apt/sources.list" -o Dir::Etc::sourceparts=-
    -o "Dir::State=$PWD/apt" -o "Dir::State::status=$PWD/apt/status" -o "Dir::Cache=$PWD/apt")
apt-get -qq "${own[@]}" update

# The parser and the reference target use no ROCm library, so those (0.5 GB) are left out.
protobuf=$(apt-cache "${own[@]}" depends migraphx-tools | grep -o 'libprotobuf[^ ]*')
(cd apt && apt-get -qq "${own[@]}" download libmigraphx-c3 migraphx-tools "$protobuf" \
    libc6 libgcc-s1 libsqlite3-0 libstdc++6 zlib1g)
for package in apt/*.deb; do
    dpkg-deb --fsys-tarfile "$package" |
        tar -x --exclude 'libmigraphx_device.*' --exclude 'libmigraphx_gpu.*'
done
echo "MIGraphX $(dpkg-deb --field apt/migraphx-tools_*.deb Version) is in $PWD"
rm -r apt

cat > run <<'RUN'
#!/bin/sh
lib=$(dirname "$(readlink -f "$0")")/usr/lib/x86_64-linux-gnu
exec "$lib/ld-linux-x86-64.so.2" --library-path "$lib:$lib/migraphx/lib" "$@"
RUN
chmod +x run
