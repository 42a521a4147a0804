CFLAGS = -O2 -g -Wall

.PHONY: run clean
run: host sandbox.sfi match.sfi
	./host
	./host sandbox.sfi
	./host match.sfi

# At a fixed address, so that each run is the same.
host: host.c decoder.o
	$(CC) $(CFLAGS) -no-pie -o $@ $^ $$(pkg-config --cflags --libs sfi)

decoder.o: decoder.h

%.sfi: decoder.o
	sfi-link -o $@ $< --export decode --mode $*

clean:
	$(RM) host decoder.o sandbox.sfi match.sfi
