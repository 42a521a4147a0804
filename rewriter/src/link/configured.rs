//! The folders that the administrator has told the dynamic linker to search.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

const CONFIGURATION: &str = "/etc/ld.so.conf";
const DEEPEST: usize = 8;

/// Adds to `consulted` each file and folder whose change could change the answer.
pub fn directories(consulted: &mut Vec<PathBuf>) -> Vec<PathBuf> {
    read(CONFIGURATION.as_ref(), 0, consulted)
}

fn read(path: &Path, depth: usize, consulted: &mut Vec<PathBuf>) -> Vec<PathBuf> {
    consulted.push(path.into());
    let mut directories = Vec::new();
    for line in std::fs::read(path).unwrap_or_default().split(|&byte| byte == b'\n') {
        let line = line.split(|&byte| byte == b'#').next().unwrap_or_default().trim_ascii();
        match line.strip_prefix(b"include") {
            Some(pattern) if depth < DEEPEST => {
                for file in matches(&path.with_file_name("").join(OsStr::from_bytes(pattern.trim_ascii())), consulted) {
                    directories.extend(read(&file, depth + 1, consulted));
                }
            }
            _ => directories.extend(line.starts_with(b"/").then(|| OsStr::from_bytes(line).into())),
        }
    }
    directories
}

/// The files that a pattern names, if it has no wildcard but one `*` in its last part.
fn matches(pattern: &Path, consulted: &mut Vec<PathBuf>) -> Vec<PathBuf> {
    let name = pattern.file_name().unwrap_or_default().as_bytes();
    let Some(star) = name.iter().position(|&byte| byte == b'*') else { return vec![pattern.into()] };
    let folder = pattern.with_file_name("");
    let is_match = |entry: &std::fs::DirEntry| {
        entry.file_name().as_bytes().strip_prefix(&name[..star]).is_some_and(|it| it.ends_with(&name[star + 1..]))
    };
    let entries = std::fs::read_dir(&folder).into_iter().flatten().flatten();
    let mut files: Vec<PathBuf> = entries.filter(is_match).map(|entry| entry.path()).collect();
    consulted.push(folder);
    files.sort();
    files
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

    #[test]
    fn follows_includes_in_order() {
        let folder = tempfile::tempdir().unwrap();
        let at = |name: &str| folder.path().join(name);
        fs::create_dir(at("parts")).unwrap();
        fs::write(at("main"), "/first # why\ninclude parts/*.conf\n\n  /last\n").unwrap();
        for (name, text) in [("b.conf", "/b"), ("a.conf", "# /no\n/a\n"), ("c.old", "/c")] {
            fs::write(at("parts").join(name), text).unwrap();
        }
        assert_eq!(super::read(&at("main"), 0, &mut Vec::new()), ["/first", "/a", "/b", "/last"].map(Path::new));
    }
}
