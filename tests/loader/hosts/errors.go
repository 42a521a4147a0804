// Goroutines fail at once, each in its own way, and read their errors on other threads.
package main

/*
#cgo pkg-config: sfi
#include "box_stubs.h"
*/
import "C"

import (
	"fmt"
	"os"
	"runtime"
	"strings"
	"sync"
	"syscall"
)

// Returns on another thread: a goroutine that has locked the first one keeps it until `release` is closed.
func changeThread(release chan struct{}) {
	for first := syscall.Gettid(); syscall.Gettid() == first; {
		started := make(chan struct{})
		go func() {
			runtime.LockOSThread()
			defer runtime.UnlockOSThread()
			isFirst := syscall.Gettid() == first
			close(started)
			if isFirst {
				<-release
			}
		}()
		<-started
	}
}

func expect(failure *C.sfi_error, status C.sfi_status, text string, then func(*C.sfi_fault) bool) {
	release := make(chan struct{})
	defer close(release)
	changeThread(release)
	message := C.GoString(C.sfi_error_message(failure))
	if C.sfi_error_status(failure) != status || !strings.Contains(message, text) || !then(C.sfi_error_fault(failure)) {
		panic(fmt.Sprintf("wanted %q, and got %q", text, message))
	}
	C.sfi_error_free(failure)
}

func noFault(fault *C.sfi_fault) bool { return fault == nil }

func open() *C.box_library {
	library := (*C.box_library)(C.malloc(C.sizeof_box_library))
	expect(C.box_try_library_open(library, C.CString(os.Args[1]), nil), C.SFI_OK, "", noFault)
	return library
}

func fail(shared *C.box_library, number int) {
	var module *C.sfi_module
	path := fmt.Sprintf("/absent/%d.sfi", number)
	expect(C.sfi_try_module_open(C.CString(path), C.SFI_PROTECT_ALL, &module), C.SFI_SYSTEM_ERROR, path, noFault)

	size := 1<<32 + number
	var address C.uint64_t
	expect(C.sfi_try_allocate(shared.domain, C.size_t(size), &address), C.SFI_OUT_OF_MEMORY, fmt.Sprint(size), noFault)

	own := open()
	failure := C.box_try_store(own, C.long(number))
	expect(C.box_try_library_close(own), C.SFI_OK, "", noFault)
	expect(failure, C.SFI_FAULT, "wild access", func(fault *C.sfi_fault) bool {
		return uint32(fault.address) == uint32(number) && C.GoString(fault.frames.function) == "store"
	})
}

func main() {
	shared := open()
	var group sync.WaitGroup
	for first := 100; first < 900; first += 100 {
		group.Add(1)
		go func(first int) {
			defer group.Done()
			for number := first; number < first+4; number++ {
				fail(shared, number)
			}
		}(first)
	}
	group.Wait()
	fmt.Println("done")
}
