//! What serves for the symbols that a shared runtime keeps for old programs, and its archive lacks.

use crate::read::shared_object::DynamicSymbol;

/// The functions and variables of `old_versions.c` start with this.
pub const OLD_PREFIX: &[u8] = b"__sfi_old_";

const FIRST: &str = "GLIBC_2.2.5";
const WAIT: &str = "_ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE";

/// In their first version these also served `matherr`, which no program can now turn on, or `signgam` under
/// another name.
const MATHS: [&str; 15] = [
    "exp", "expf", "exp2", "exp2f", "exp10", "exp10f", "fmod", "fmodf", "pow", "powf", "hypot", "hypotf", "lgamma",
    "lgammaf", "lgammal",
];

/// A name and a version, with the function that does the same.
const EQUIVALENTS: [(&str, &str, &str); 9] = [
    // Its operands may overlap.
    ("memcpy", FIRST, "memmove"),
    ("pow10", FIRST, "exp10"),
    ("pow10f", FIRST, "exp10f"),
    ("pow10l", FIRST, "exp10l"),
    ("pthread_yield", FIRST, "sched_yield"),
    ("__sigismember", FIRST, "sigismember"),
    // These differ in how they start a script, and a domain starts nothing.
    ("posix_spawn", FIRST, "posix_spawn"),
    ("posix_spawnp", FIRST, "posix_spawnp"),
    // It ended the program if the thread was cancelled in it.
    (WAIT, "GLIBCXX_3.4.11", WAIT),
];

/// A name and a version, with what `old_versions.c` calls it.
const REMADE: [(&str, &str, &str); 25] = [
    ("fmemopen", FIRST, "fmemopen"),
    ("glob", FIRST, "glob"),
    ("glob64", FIRST, "glob"),
    ("log", FIRST, "log"),
    ("logf", FIRST, "logf"),
    ("log2", FIRST, "log2"),
    ("log2f", FIRST, "log2f"),
    ("nftw", FIRST, "nftw"),
    ("nftw64", FIRST, "nftw"),
    ("pthread_kill", FIRST, "pthread_kill"),
    ("quick_exit", "GLIBC_2.10", "quick_exit"),
    ("realpath", FIRST, "realpath"),
    ("regexec", FIRST, "regexec"),
    ("__xmknod", FIRST, "xmknod"),
    ("__xmknodat", "GLIBC_2.4", "xmknodat"),
    ("sys_errlist", "GLIBC_2.12", "sys_errlist"),
    ("_sys_errlist", "GLIBC_2.12", "sys_errlist"),
    ("sys_nerr", "GLIBC_2.12", "sys_nerr"),
    ("_sys_nerr", "GLIBC_2.12", "sys_nerr"),
    ("sys_siglist", "GLIBC_2.3.3", "sys_siglist"),
    ("_sys_siglist", "GLIBC_2.3.3", "sys_siglist"),
    ("__malloc_hook", FIRST, "malloc_hook"),
    ("__realloc_hook", FIRST, "realloc_hook"),
    ("__memalign_hook", FIRST, "memalign_hook"),
    ("__free_hook", FIRST, "free_hook"),
];

/// The name of what does the same, which an archive may have, or else `old_versions.c`.
pub fn stand_in(symbol: &DynamicSymbol) -> Option<Vec<u8>> {
    let version = symbol.version?.name;
    let find = |list: &[(&str, &str, &'static str)]| {
        let is_meant = |it: &&(&str, &str, _)| (it.0.as_bytes(), it.1.as_bytes()) == (symbol.name, version);
        list.iter().find(is_meant).map(|it| it.2.as_bytes())
    };
    if version == FIRST.as_bytes() && MATHS.iter().any(|name| name.as_bytes() == symbol.name) {
        return Some(symbol.name.into());
    }
    // `-ffast-math` used to call the functions behind those that check for errors.
    if let Some(function) = symbol.name.strip_prefix(b"__").and_then(|it| it.strip_suffix(b"_finite")) {
        return Some([b"__ieee754_", function].concat());
    }
    find(&EQUIVALENTS).map(Vec::from).or_else(|| Some([OLD_PREFIX, find(&REMADE)?].concat()))
}
