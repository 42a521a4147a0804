#!/bin/sh
# unpack_glibc.sh CODENAME [PACKAGE...]
#
# Unpacks the C library of a Debian release, and any more packages, as build/glibc/CODENAME. It installs nothing.
# The compilers in that folder's `compilers` build against it.
# The packages come from where the machine gets its own, or from $DEBIAN_MIRROR, and apt checks their signatures.
set -eu
cd "$(dirname "$0")/.."

keyring=/usr/share/keyrings/debian-archive-keyring.gpg
codename=$1
shift
root="$PWD/build/glibc/$codename"
work="$root.partial"

# A source has a label only once the machine has fetched its lists.
own_mirror() {
    {
        apt-get indextargets --format '$(REPO_URI)' 'Label: Debian'
        apt-get indextargets --format '$(REPO_URI)' --no-release-info 'Component: main' | grep '/debian/$'
    } | head -n 1
}

# apt keeps its lists in our folder. Of the machine's settings it takes those for the network, and none of the hooks.
download() {
    mkdir -p "$work/lists/partial" "$work/empty"
    echo "deb [arch=amd64 signed-by=$keyring] $mirror $codename main" >"$work/sources.list"
    apt-config dump Acquire | grep -v '^Acquire::IndexTargets' >"$work/apt.conf"
    cat >>"$work/apt.conf" <<END
Dir::Etc { Parts "$work/empty"; SourceParts "$work/empty"; SourceList "$work/sources.list"; };
Dir::State "$work" { Status "/dev/null"; };
Dir::Cache "$work";
APT::Sandbox::User "$(id -un)";
Acquire::Retries "3";
END
    APT_CONFIG="$work/apt.conf" apt-get -qq update --error-on=any
    (cd "$work" && APT_CONFIG="$work/apt.conf" apt-get -qq download "$@")
}

unpack() {
    # Older releases have files under /lib, and newer ones expect it to lead to /usr/lib.
    mkdir -p "$work/root/usr/lib" "$work/root/usr/lib64"
    ln -s usr/lib usr/lib64 "$work/root"
    for package in "$work"/*.deb; do
        dpkg-deb --fsys-tarfile "$package" >"$work/files.tar"
        tar -xf "$work/files.tar" --keep-directory-symlink -C "$work/root"
    done
    # An absolute link would lead to the machine's own C library.
    find "$work/root" -type l -lname '/*' | while read -r link; do
        ln -sfnr "$work/root$(readlink "$link")" "$link"
    done
    mv "$work/root" "$root"
}

# Other libraries and their headers are still the machine's.
write_compiler() {
    cat >"$root/compilers/$1" <<END
#!/bin/sh
root=\${0%/compilers/*}
libraries=\$root/usr/lib/x86_64-linux-gnu
for runtime in "\$root"/usr/lib/gcc/x86_64-linux-gnu/*; do
    [ -d "\$runtime" ] && set -- "\$@" -B "\$runtime"
done
for headers in "\$root"/usr/include/c++/*; do
    [ -d "\$headers" ] && case "\$*" in *.cc*)
        set -- "\$@" -nostdinc++ -isystem "\$headers" -isystem "\$root/usr/include/x86_64-linux-gnu/c++/\${headers##*/}"
    esac
done
case " \$* " in
    *" -c "* | *" -static "* | *" -static-pie "* | *" -shared "*) ;;
    *) # The linker looks only in the sysroot for what shared objects need.
        set -- "\$@" "-Wl,--dynamic-linker=\$root/lib64/ld-linux-x86-64.so.2,--disable-new-dtags,-rpath=\$libraries" \\
            -Wl,--allow-shlib-undefined ;;
esac
PATH=\${PATH#*/compilers:} exec $2 "\$@" --sysroot="\$root" -B "\$libraries" \\
    -idirafter /usr/include/x86_64-linux-gnu -idirafter /usr/include
END
    chmod +x "$root/compilers/$1"
}

if [ ! -d "$root" ]; then
    mirror=${DEBIAN_MIRROR:-$(own_mirror)}
    if [ -z "$mirror" ] || [ ! -f "$keyring" ]; then
        echo "The tests of Debian $codename's C library need debian-archive-keyring, and a mirror in DEBIAN_MIRROR."
        exit 0
    fi
    echo "Unpacking the C library of Debian $codename in build/glibc"
    rm -rf "$work"
    download libc6 libc6-dev linux-libc-dev "$@"
    unpack
    rm -rf "$work"
fi
mkdir -p "$root/compilers"
write_compiler cc gcc
write_compiler gcc gcc
write_compiler clang "clang --gcc-toolchain=/usr"
