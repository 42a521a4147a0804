//! The system's files that hold no secret: those that every domain has, and those that a host grants all at once.

use std::path::Path;

use once_cell::race::OnceBox;
use sfi_memory::Grant::{self, ReadOnly, Writable};

use crate::directories::Directory;

/// It has the translations of every program, and counts only for a path to the C library's own.
const MESSAGES: &str = "/usr/share/locale";

/// What the C library reads for time zones, locales and character sets, and the devices that any process has.
const FOR_EVERY_DOMAIN: [(&str, Grant); 12] = [
    ("/usr/share/zoneinfo", ReadOnly),
    ("/etc/localtime", ReadOnly),
    ("/usr/lib/locale", ReadOnly),
    ("/usr/share/locale/locale.alias", ReadOnly),
    (MESSAGES, ReadOnly),
    ("/usr/lib/x86_64-linux-gnu/gconv", ReadOnly),
    ("/usr/lib64/gconv", ReadOnly),
    ("/usr/lib/gconv", ReadOnly),
    ("/dev/null", Writable),
    ("/dev/zero", Writable),
    ("/dev/random", ReadOnly),
    ("/dev/urandom", ReadOnly),
];

/// The distribution's data, and the settings and caches without which libraries cannot find it.
pub const SYSTEM: [&str; 15] = [
    "/usr/share",
    "/usr/lib",
    "/usr/lib64",
    "/lib",
    "/lib64",
    "/usr/local/share/fonts",
    "/etc/fonts",
    "/etc/magic",
    "/etc/mime.types",
    "/etc/papersize",
    "/etc/X11/rgb.txt",
    "/etc/xml",
    "/var/cache/fontconfig",
    "/var/lib/ghostscript",
    "/var/lib/xml-core",
];

pub fn is_in_system(path: &Path) -> bool {
    SYSTEM.iter().any(|name| path.starts_with(name))
}

/// The one of every domain's that an absolute path starts with, or else one that it is on the way to, for `realpath`.
/// Each is opened when some domain first names it.
pub fn named_by(path: &Path) -> Option<&'static Directory> {
    static OPENED: [OnceBox<Directory>; FOR_EVERY_DOMAIN.len()] = [const { OnceBox::new() }; _];
    let is_named = |name: &str| match name {
        MESSAGES => path.starts_with(name) && path.ends_with("LC_MESSAGES/libc.mo"),
        _ => path.starts_with(name) || Path::new(name).starts_with(path),
    };
    let mut named = FOR_EVERY_DOMAIN.iter().zip(&OPENED).filter(|((name, _), _)| is_named(name));
    named.find_map(|(&(name, grant), opened)| {
        opened.get_or_try_init(|| Directory::open_public(name.as_ref(), grant).map(Box::new)).ok()
    })
}
