//! Whether a program may start threads. A wrong yes costs some speed, and a wrong no makes `pthread_create` fail.

use crate::link::libraries::{Library, Role};
use crate::read::shared_object::{Kind, SharedObject};

/// How the names start of the functions that make threads, in the runtimes that archives stand in for.
const STARTERS: [&[u8]; 9] = [
    b"pthread_create",
    b"thrd_create",
    b"_ZNSt6thread15_M_start_thread",
    b"GOMP_parallel",
    b"GOMP_teams",
    b"aio_read",
    b"aio_write",
    b"aio_fsync",
    b"lio_listio",
];

/// A static program names nothing, but has the flags that glibc's `pthread_create` gives to `clone`.
const CLONE_FLAGS: [u8; 4] = 0x003d_0f00_u32.to_le_bytes();

pub fn starts_threads(libraries: &[Library]) -> bool {
    let linked = libraries.iter().filter(|library| matches!(library.role, Role::Linked(_)));
    linked.filter_map(|library| SharedObject::parse(&library.bytes).ok()).any(|file| match file.kind() {
        Kind::StaticProgram => file.bytes.windows(CLONE_FLAGS.len()).any(|bytes| bytes == CLONE_FLAGS),
        _ => {
            let mut references = file.symbols().unwrap_or_default().into_iter().filter(|it| !it.is_defined());
            references.any(|symbol| STARTERS.iter().any(|start| symbol.name.starts_with(start)))
        }
    })
}
