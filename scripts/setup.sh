#!/bin/sh
# Installs whatever is missing of the packages in the given lists, and of Rust.
set -eu
cd "$(dirname "$0")/.."

# Whether a command is installed, with the given file, if any, relative to its real folder.
has_command() {
    path=$(command -v "$1") && { [ -z "$2" ] || [ -e "$(dirname "$(realpath "$path")")/$2" ]; }
}

# A line names a package, and may then name a command, and a file of its, whose presence makes it needless.
missing_packages() {
    sed 's/#.*//' "$@" | while read -r package command file; do
        [ -z "$package" ] || has_command "$command" "$file" ||
            dpkg-query --show --showformat='${db:Status-Status}\n' "$package" 2>/dev/null | grep -qx installed ||
            printf ' %s' "$package"
    done
}

install_packages() {
    missing=$(missing_packages "$@")
    [ -n "$missing" ] || return 0

    echo "Installing:$missing"
    [ "$(id -u)" = 0 ] && as_root= || as_root=sudo
    $as_root apt-get update -qq
    $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends $missing
}

# A toolchain of our own goes under build/, where the Makefile looks, and leaves the user's alone.
install_rust() {
    needed=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
    found=$(cargo --version 2>/dev/null | cut -d' ' -f2)
    printf '%s\n' "$needed" "${found:-0}" | sort --version-sort --check=quiet && return 0

    echo "Installing Rust $needed in build/rust"
    mkdir -p build/rust
    export RUSTUP_HOME="$PWD/build/rust" CARGO_HOME="$PWD/build/rust"
    curl --proto =https --fail --silent --show-error --output build/rust/install.sh https://sh.rustup.rs
    RUSTUP_INIT_SKIP_PATH_CHECK=yes sh build/rust/install.sh -y --no-modify-path \
        --default-toolchain "$needed" --profile minimal --component clippy,rustfmt
    ln -sfn "toolchains/$needed-x86_64-unknown-linux-gnu" build/rust/current
}

install_packages "$@"
install_rust
