//go:build !benchmark

// A web server on the loopback address that hashes the body of a POST, with bcrypt in a domain.
//
//	make && ./server
//	curl --data secret http://127.0.0.1:8000
//
// It links against the libsfi.so of the installation that built it, so ship that file with it.
package main

import (
	"bytes"
	"crypto/rand"
	"encoding/base64"
	"flag"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"runtime"
	"time"
)

// bcrypt would ignore the rest.
const mostPasswordBytes = 72

var saltEncoding = base64.NewEncoding("./ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789")

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func main() {
	port := flag.Int("port", 8000, "0 for any free one")
	cost := flag.Int("cost", 10, "from 4 to 31")
	module := flag.String("module", "crypt.sfi", "libcrypt, from sfi-link")
	seconds := flag.Float64("time-limit", 5, "in seconds, for each call of the library")
	flag.Parse()
	hasher := must(NewHasher(*module, 4*runtime.NumCPU(), time.Duration(*seconds*float64(time.Second))))

	listener := must(net.Listen("tcp", fmt.Sprintf("127.0.0.1:%d", *port)))
	fmt.Printf("http://%s\n", listener.Addr())
	log.Fatal(http.Serve(listener, http.HandlerFunc(func(response http.ResponseWriter, request *http.Request) {
		password, err := io.ReadAll(http.MaxBytesReader(response, request.Body, mostPasswordBytes))
		if err != nil || bytes.IndexByte(password, 0) >= 0 {
			response.WriteHeader(http.StatusBadRequest)
			return
		}
		salt := make([]byte, 16)
		must(rand.Read(salt))
		hash, err := hasher.Crypt(string(password), fmt.Sprintf("$2b$%02d$%.22s", *cost, saltEncoding.EncodeToString(salt)))
		if err != nil {
			log.Print(err)
			response.WriteHeader(http.StatusInternalServerError)
			return
		}
		io.WriteString(response, hash)
	})))
}
