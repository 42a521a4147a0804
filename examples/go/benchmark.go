//go:build benchmark

// Times a Hasher against the same libcrypt linked into the program.
package main

// #cgo LDFLAGS: -lcrypt
// #include <crypt.h>
// #include <stdlib.h>
import "C"

import (
	"flag"
	"fmt"
	"log"
	"sort"
	"time"
	"unsafe"
)

func unprotected(password, setting string) (string, error) {
	cPassword, cSetting := C.CString(password), C.CString(setting)
	defer C.free(unsafe.Pointer(cPassword))
	defer C.free(unsafe.Pointer(cSetting))
	scratch := C.calloc(1, C.sizeof_struct_crypt_data)
	defer C.free(scratch)
	return C.GoString(C.crypt_rn(cPassword, cSetting, scratch, C.sizeof_struct_crypt_data)), nil
}

func median(numbers []float64) float64 {
	sort.Float64s(numbers)
	return numbers[len(numbers)/2]
}

func main() {
	rounds := flag.Int("rounds", 101, "the median of these counts")
	flag.Parse()
	hasher, err := NewHasher("crypt.sfi", 1, time.Minute)
	if err != nil {
		log.Fatal(err)
	}
	sides := [2]func(string, string) (string, error){unprotected, hasher.Crypt}
	fmt.Println("| cost | unprotected, hashes/s | in a domain | throughput lost |\n|---|---|---|---|")
	for _, cost := range []int{4, 10} {
		var rates [2][]float64
		var losses []float64
		// The two sides take turns, and turns to go first.
		for round := 0; round < *rounds; round++ {
			var hashes [2]string
			for _, side := range []int{round % 2, 1 - round%2} {
				start := time.Now()
				if hashes[side], err = sides[side]("secret", fmt.Sprintf("$2b$%02d$%021d.", cost, round)); err != nil {
					log.Fatal(err)
				}
				rates[side] = append(rates[side], 1/time.Since(start).Seconds())
			}
			if hashes[0] != hashes[1] {
				log.Fatal("the answers differ: ", hashes)
			}
			losses = append(losses, 1-rates[1][round]/rates[0][round])
		}
		fmt.Printf("| %d | %.1f | %.1f | %.1f%% |\n", cost, median(rates[0]), median(rates[1]), 100*median(losses))
	}
}
