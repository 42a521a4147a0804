// A Go host: its own faults must still become panics, and its scheduler must still preempt.
package main

/*
#cgo pkg-config: sfi
#include <sfi.h>
*/
import "C"

import (
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"sync"
)

func ownFault() (recovered bool) {
	defer func() { recovered = recover() != nil }()
	var pointer *int
	*pointer = 1
	return
}

// The goroutine may be on another thread by now, so sfi_last_error would not do.
func statusOf(failure *C.sfi_error) C.sfi_status {
	defer C.sfi_error_free(failure)
	return C.sfi_error_status(failure)
}

func call(module *C.sfi_module, config *C.sfi_config, name string) C.sfi_status {
	var domain *C.sfi_domain
	var function C.sfi_function
	C.sfi_module_function(module, C.CString(name), &function)
	if failure := C.sfi_try_domain_new(module, config, &domain); failure != nil {
		return statusOf(failure)
	}
	defer C.sfi_domain_free(domain)
	return statusOf(C.sfi_try_call(domain, &function, nil, 0, nil))
}

func main() {
	var module *C.sfi_module
	C.sfi_module_open(C.CString(os.Args[1]), C.SFI_PROTECT_ALL, &module)
	limited := C.sfi_config_new()
	C.sfi_config_timeout(limited, 0.5)
	go func() {
		for {
		}
	}()
	var group sync.WaitGroup
	for i := 0; i < 4; i++ {
		group.Add(1)
		go func() {
			defer group.Done()
			good := call(module, limited, "spin") == C.SFI_TIMEOUT
			for _, name := range []string{"store", "divide", "recurse"} {
				good = good && call(module, nil, name) == C.SFI_FAULT && ownFault()
				good = good && exec.Command("true").Run() == nil
				runtime.GC()
			}
			fmt.Println(good)
		}()
	}
	group.Wait()
}
