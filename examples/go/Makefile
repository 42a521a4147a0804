include $(shell sfi-config --makefile)

export PKG_CONFIG_PATH := $(shell sfi-config --pkg-config-dir)

all: server benchmark

# The module is the same as the Node.js example's.
vpath glue.c ../node
CFLAGS = -O2
SFI_LDFLAGS = --export hash
SFI_LDLIBS = -l:libcrypt.so
SFI_HEADERS = ../node/glue.h

crypt.sfi: glue.o

server benchmark: %: %.go hasher.go crypt_stubs.h
	go build -buildvcs=false -tags $@ -o $@

.PHONY: all clean
clean:
	$(RM) -r server benchmark glue.o crypt.sfi* crypt_stubs.h sfi_*.h .sfi-deps
