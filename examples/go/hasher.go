package main

// #cgo pkg-config: sfi
// #include "crypt_stubs.h"
import "C"

import (
	"errors"
	"strings"
	"time"
	"unsafe"
)

// A Hasher runs crypt(3) in domains, for any number of goroutines.
type Hasher struct {
	library C.crypt_library // with no domain: each hash leases one
	pool    *C.sfi_pool
	turns   chan struct{} // makes a goroutine wait when the pool would refuse it
}

// A goroutine may change threads between two calls, so each call has the `try` form, which returns its own error.
func check(failure *C.sfi_error) error {
	if failure == nil {
		return nil
	}
	defer C.sfi_error_free(failure)
	return errors.New(C.GoString(C.sfi_error_message(failure)))
}

// NewHasher verifies the module, which it keeps until the program ends.
func NewHasher(modulePath string, domains int, limit time.Duration) (*Hasher, error) {
	path, config := C.CString(modulePath), C.sfi_config_new()
	defer C.free(unsafe.Pointer(path))
	defer C.sfi_config_free(config)
	if err := check(C.sfi_try_config_timeout(config, C.double(limit.Seconds()))); err != nil {
		return nil, err
	}
	var module *C.sfi_module
	if err := check(C.sfi_try_module_open(path, C.SFI_PROTECT_ALL, &module)); err != nil {
		return nil, err
	}
	var library C.crypt_library
	if err := check(C.crypt_try_library_attach(&library, module, nil)); err != nil {
		C.sfi_module_free(module)
		return nil, err
	}
	return &Hasher{library, C.sfi_pool_new_exclusive(C.size_t(domains), config), make(chan struct{}, domains)}, nil
}

// Crypt hashes a password with the method, cost and salt in `setting`.
func (hasher *Hasher) Crypt(password, setting string) (string, error) {
	if strings.ContainsRune(password+setting, 0) {
		return "", errors.New("C would see only what is before the NUL")
	}
	hasher.turns <- struct{}{}
	defer func() { <-hasher.turns }()
	library := hasher.library
	var lease *C.sfi_lease
	if err := check(C.sfi_try_pool_get(hasher.pool, library.module, nil, 0, &lease)); err != nil {
		return "", err
	}
	defer C.sfi_lease_free(lease)
	library.domain = C.sfi_lease_domain(lease)
	// This leaves nothing of this password for the next call to find.
	defer C.sfi_domain_reset(library.domain)

	cPassword, cSetting := C.CString(password), C.CString(setting)
	defer C.free(unsafe.Pointer(cPassword))
	defer C.free(unsafe.Pointer(cSetting))
	var answer C.sfi_bytes
	if err := check(C.crypt_try_hash(&library, cPassword, cSetting, &answer)); err != nil {
		return "", err
	}
	defer C.free(unsafe.Pointer(answer.data))
	hash := C.GoString(answer.data)
	if !strings.HasPrefix(hash, setting) {
		return "", errors.New("the library gave no hash for that setting")
	}
	return hash, nil
}
