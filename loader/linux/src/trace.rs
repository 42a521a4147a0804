//! A finished system call, for people to read.

use std::{fmt, io};

use sfi_memory::Memory;
use sfi_os::syscall::Syscall;
use sfi_os::syscall_names;
use sfi_verifier::escape;

/// A system call and what came of it. It displays as one line, much as `strace` would show it.
pub struct Trace<'a> {
    pub syscall: Syscall,
    /// The result or `errno`. None if the call stopped the domain.
    pub result: Option<Result<u64, i32>>,
    /// Why the arbiter or a hook refused it.
    pub reason: Option<&'static str>,
    pub memory: &'a Memory,
}

impl<'a> Trace<'a> {
    #[doc(hidden)]
    pub fn new(syscall: Syscall, value: Option<u64>, reason: Option<&'static str>, memory: &'a Memory) -> Self {
        let is_errno = |value: u64| (-4095..0).contains(&(value as i64));
        let result = value.map(|value| if is_errno(value) { Err(-(value as i32)) } else { Ok(value) });
        let reason = reason.filter(|_| !matches!(result, Some(Ok(_))));
        Self { syscall, result, reason, memory }
    }
}

impl fmt::Display for Trace<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unknown = format!("syscall_{}", self.syscall.number);
        let (name, forms) = syscall_names::syscall(self.syscall.number).unwrap_or((&unknown, "xxxxxx"));
        let show = |(form, value): (char, u64)| match form {
            'd' => (value as i32).to_string(),
            'u' => value.to_string(),
            'o' => format!("0{:o}", value as u32),
            's' if let Ok(path) = self.memory.read_string(value, libc::PATH_MAX as usize) => {
                format!("\"{}\"", escape(path.to_bytes()).replace('"', "\\\""))
            }
            _ => format!("{value:#x}"),
        };
        let arguments: Vec<_> = forms.chars().zip(self.syscall.arguments).map(show).collect();
        write!(f, "{name}({}) = ", arguments.join(", "))?;
        match self.result {
            None if let Some(reason) = self.reason => write!(f, "? ({reason})"),
            None => write!(f, "?"),
            Some(Ok(address)) if address >> 32 != 0 => write!(f, "{address:#x}"),
            Some(Ok(result)) => write!(f, "{result}"),
            Some(Err(errno)) => {
                let system = io::Error::from_raw_os_error(errno).kind().to_string();
                let name = syscall_names::error(errno).map_or_else(|| format!("errno {errno}"), Into::into);
                write!(f, "-1 {name} ({})", self.reason.unwrap_or(&system))
            }
        }
    }
}
