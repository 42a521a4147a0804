# make && ./host aaaaaaaaaaaaaaaaaaaa
include $(shell sfi-config --makefile)

CFLAGS = -O2 $(SFI_HOST_CFLAGS)

# squeeze_module.o carries the module inside the host.
host: host.o squeeze_module.o
	$(CC) -o $@ $^ $(SFI_HOST_LIBS)

host.o: squeeze_stubs.h squeeze_module.h
squeeze.o: squeeze.h

squeeze.sfi: squeeze.o
squeeze.sfi: SFI_LDLIBS = -lz
