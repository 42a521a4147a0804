//! The system's files that hold no secret: those that every domain has, and those that a host grants all at once.

use std::path::Path;

use once_cell::race::OnceBox;
use sfi_memory::Grant::{self, ReadOnly, Writable};

use crate::directories::Directory;

/// What the C library reads for time zones, locales and character sets, and the devices that any process has.
const FOR_EVERY_DOMAIN: [(&str, Grant); 11] = [
    ("/usr/share/zoneinfo", ReadOnly),
    ("/etc/localtime", ReadOnly),
    ("/usr/lib/locale", ReadOnly),
    ("/usr/share/locale/locale.alias", ReadOnly),
    ("/usr/lib/x86_64-linux-gnu/gconv", ReadOnly),
    ("/usr/lib64/gconv", ReadOnly),
    ("/usr/lib/gconv", ReadOnly),
    ("/dev/null", Writable),
    ("/dev/zero", Writable),
    ("/dev/random", ReadOnly),
    ("/dev/urandom", ReadOnly),
];

/// The distribution's data, and the settings and caches without which libraries cannot find it.
pub const SYSTEM: [&str; 14] = [
    "/usr/share",
    "/usr/lib",
    "/usr/lib64",
    "/lib",
    "/lib64",
    "/usr/local/share/fonts",
    "/etc/fonts",
    "/etc/mime.types",
    "/etc/papersize",
    "/etc/X11/rgb.txt",
    "/etc/xml",
    "/var/cache/fontconfig",
    "/var/lib/ghostscript",
    "/var/lib/xml-core",
];

/// The one of every domain's that an absolute path starts with. Each is opened when some domain first names it.
pub fn named_by(path: &Path) -> Option<&'static Directory> {
    static OPENED: [OnceBox<Directory>; FOR_EVERY_DOMAIN.len()] = [const { OnceBox::new() }; _];
    let (&(name, grant), opened) =
        FOR_EVERY_DOMAIN.iter().zip(&OPENED).find(|((name, _), _)| path.starts_with(name))?;
    opened.get_or_try_init(|| Directory::open_public(name.as_ref(), grant).map(Box::new)).ok()
}
