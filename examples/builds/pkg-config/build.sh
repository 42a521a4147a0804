#!/bin/sh
# ./build.sh && ./host
set -eu
PKG_CONFIG_PATH=$(sfi-config --pkg-config-dir)${PKG_CONFIG_PATH:+:$PKG_CONFIG_PATH}
export PKG_CONFIG_PATH

# pkg-config escapes spaces and other letters in paths. An @file undoes that, and $(...) would not.
pkg-config --static --libs libpng >module.flags
pkg-config --cflags --libs sfi-static >host.flags

sfi-link -o png.sfi @module.flags --export png_access_version_number
sfi-embed png.sfi
cc -o host host.c png_module.o @host.flags
