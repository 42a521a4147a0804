include $(shell sfi-config --makefile)

# Node.js keeps its headers beside its program, whoever built it, so nothing is downloaded.
NODE_INCLUDE ?= $(dir $(realpath $(shell command -v node)))../include/node
CFLAGS = -O2 -g -Wall -fPIC -I$(NODE_INCLUDE) $(SFI_HOST_CFLAGS)

all: sandboxed.node unprotected.node crypt.sfi

SFI_LDFLAGS = --export hash
SFI_LDLIBS = -l:libcrypt.so
SFI_HEADERS = glue.h

crypt.sfi: glue.o
glue.o: glue.h

# The loader is linked in, so the addon and crypt.sfi are all that there is to ship.
sandboxed.node: addon.o sandboxed.o
	$(CC) -shared -o $@ $^ $(SFI_HOST_STATIC_LIBS)

unprotected.node: addon.o unprotected.o
	$(CC) -shared -o $@ $^ -lcrypt

addon.o sandboxed.o unprotected.o: hasher.h
sandboxed.o: crypt_stubs.h

.PHONY: all clean
clean:
	$(RM) -r *.o *.node crypt.sfi* crypt_stubs.h sfi_*.h .sfi-deps
