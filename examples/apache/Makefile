include $(shell sfi-config --makefile)

APXS ?= apxs
APACHE_CFLAGS := -I$(shell $(APXS) -q INCLUDEDIR) $(shell pkg-config --cflags apr-1 apr-util-1)
CFLAGS = -O2 -g -Wall -fPIC $(APACHE_CFLAGS) $(SFI_HOST_CFLAGS)

all: mod_markdown.so mod_markdown_unprotected.so markdown.sfi

# The module is laid out by a profile, which a counting copy makes as it renders a typical page.
TYPICAL_PAGE ?= README.md

SFI_LDFLAGS = --export render --export small_page
SFI_LDLIBS = -lmarkdown
SFI_HEADERS = glue.h

markdown.sfi: glue.o | markdown.profile
markdown.sfi: private SFI_PROFILE = markdown.profile
counting.sfi: glue.o
counting.sfi: SFI_LDFLAGS += --instrument

markdown.profile: train counting.sfi $(TYPICAL_PAGE)
	$(RM) $@
	./train counting.sfi $@ < $(TYPICAL_PAGE)

train: train.o
	$(CC) -o $@ $^ $(SFI_HOST_LIBS)

# The loader is linked in, so the Apache module and markdown.sfi are all that there is to install.
mod_markdown.so: mod_markdown.o sandboxed.o
	$(CC) -shared -o $@ $^ $(SFI_HOST_STATIC_LIBS)

mod_markdown_unprotected.so: mod_markdown.o unprotected.o
	$(CC) -shared -o $@ $^ -lmarkdown

mod_markdown.o sandboxed.o unprotected.o: renderer.h
sandboxed.o: markdown_stubs.h
glue.o: glue.h
glue.o unprotected.o: flags.h

.PHONY: all clean
clean:
	$(RM) -r train *.o *.so *.sfi *.stamp *.profile markdown_stubs.h sfi_*.h .sfi-deps
