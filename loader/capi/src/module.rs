//! `sfi_module`.

use std::ffi::c_uint;

use sfi_loader::{Error, Function, Module, Protect};

use crate::arguments::{Out, Text, array};
use crate::last_error::produce;
use crate::status::Status;

fn protect(weakest: c_uint) -> Result<Protect, Error> {
    (u8::try_from(weakest).ok().and_then(Protect::from_byte))
        .ok_or_else(|| Error::Invalid(format!("{weakest} is not an sfi_protect")))
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn sfi_module_open(path: Text, weakest: c_uint, module: Out<Box<Module>>) -> Status {
    produce(module, || Module::open_accepting(path.path(), protect(weakest)?).map(Box::new))
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn sfi_module_from_bytes(
    name: Text,
    bytes: *const u8,
    size: usize,
    weakest: c_uint,
    module: Out<Box<Module>>,
) -> Status {
    // SAFETY: `sfi.h` has the caller give `size` bytes.
    let bytes = unsafe { array(bytes, size) };
    produce(module, || Module::from_bytes(name.bytes(), bytes?.to_vec(), protect(weakest)?).map(Box::new))
}

#[unsafe(no_mangle)]
pub extern "C" fn sfi_module_free(_: Option<Box<Module>>) {}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn sfi_module_function(module: &Module, name: Text, function: Out<Function>) -> Status {
    produce(function, || module.function(&name.name()))
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn sfi_module_function_at(module: &Module, pointer: u64, function: Out<Function>) -> Status {
    produce(function, || module.function_at(pointer))
}

#[unsafe(no_mangle)]
pub extern "C" fn sfi_module_has_threads(module: &Module) -> bool {
    module.image().has_threads()
}
