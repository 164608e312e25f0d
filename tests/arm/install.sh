#!/usr/bin/env bash
# Unpacks an emulator, Debian's Python for ARM64 and its wheels into the folder given. It needs a
# host with apt, and neither root nor any change to that host's packages.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/../.." && pwd)
python=${PYTHON:-python3}
host=$(dpkg --print-architecture)
rm -rf "$1/apt" "$1/root" "$1/wheels"
mkdir -p "$1"/apt/{lists,archives}/partial "$1/root"
cd "$1"

# With a state of its own, in which nothing is installed, apt fetches every dependency.
touch apt/status
apt=(apt-get -qq -o Dir::State="$PWD/apt" -o Dir::State::status="$PWD/apt/status"
  -o Dir::Cache="$PWD/apt" -o APT::Sandbox::User="$(id -un)"
  -o APT::Architecture=arm64 -o APT::Architectures="arm64,$host")
"${apt[@]}" update
"${apt[@]}" install --download-only --no-install-recommends python3 libstdc++6
(cd apt/archives && "${apt[@]}" download "qemu-user-static:$host")
for package in apt/archives/*.deb; do dpkg -x "$package" root; done
find root/usr/bin -name 'qemu-*' ! -name 'qemu-aarch64*' -delete
rm -r apt

version=$(readlink root/usr/bin/python3)
requirements=$("$python" -c "
import sys, tomllib
print(*tomllib.load(sys.stdin.buffer)['project']['dependencies'])" <"$checkout/pyproject.toml")
"$python" -m pip install --quiet --target wheels --only-binary :all: \
  --python-version "${version#python}" --platform=manylinux{2014,_2_27,_2_28}_aarch64 \
  $requirements hypothesis pytest
# Compiling the standard library under emulation would cost each first import several seconds.
"$python" -m compileall -qq root/usr/lib/"$version" || true
