MODULE_big = plsfi
OBJS = plsfi.o watch.o
EXTENSION = plsfi
DATA = plsfi--1.0.sql
EXTRA_CLEAN = overlap.o overlap.sfi unprotected.o unprotected.so

# The loader is linked in, as the server's user may be unable to read the folder of libsfi.so.
PG_CPPFLAGS := $(shell pkg-config --cflags sfi)
SHLIB_LINK := $(shell pkg-config --variable=libdir sfi)/libsfi.a -lm -Wl,-Bsymbolic-functions
override with_llvm = no

PG_CONFIG ?= pg_config
PGXS := $(shell $(PG_CONFIG) --pgxs)
include $(PGXS)

all: overlap.sfi unprotected.so
$(OBJS): watch.h

# Its author would do this, with no knowledge of domains.
overlap.o: overlap.c overlap.h
	$(CC) -O2 -g -fPIC -c -o $@ $<

overlap.sfi: overlap.o
	sfi-link -o $@ $<

unprotected.so: unprotected.o overlap.o
	$(CC) -shared -Wl,-Bsymbolic-functions -o $@ $^
