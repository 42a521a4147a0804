CFLAGS = -O2 -g -Wall

.PHONY: run clean
run: host proxies/libdecoder.so sandbox.sfi match.sfi
	./host
	LD_LIBRARY_PATH=proxies ./host
	./host sandbox.sfi
	./host match.sfi

# At a fixed address, so that each run is the same.
host: host.c libdecoder.so
	$(CC) $(CFLAGS) -no-pie -o $@ $< -L. -ldecoder -Wl,--enable-new-dtags,-rpath,'$$ORIGIN' $$(pkg-config --cflags --libs sfi)

decoder.o: CFLAGS += -fPIC
decoder.o: decoder.h

libdecoder.so: decoder.o
	$(CC) -shared -o $@ $<

proxies/libdecoder.so: libdecoder.so decoder.toml
	sfi-proxy ./$< --marshalling decoder.toml -o proxies

%.sfi: decoder.o
	sfi-link -o $@ $< --export decode --mode $*

clean:
	$(RM) -r host decoder.o libdecoder.so proxies sandbox.sfi match.sfi
