//! Starting a module as Linux starts a process.

use std::sync::atomic::Ordering::Relaxed;

use object::read::elf::{ElfFile64, ProgramHeader};
use object::{LittleEndian as LE, elf};
use sfi_verifier::layout::{IMAGE_LIMIT, PAGE_SIZE, STACK_TOP, THREAD_POINTER};

use crate::arbiter::{MisplacedThreadPointer, USER};
use crate::memory::{Map, STACK_SIZE, Seeds};
use crate::x86::cpuid;
use crate::{Error, Guest, Kind, Module};

impl Guest {
    /// Runs the module in an empty domain until it reaches the return gate, and returns its stack
    /// pointer there. The domain is left stopped.
    pub(crate) fn start(&mut self, seeds: Seeds) -> Result<u64, Error> {
        let first_break = match self.module.0.first_break.load(Relaxed) {
            0 => guess_first_break(&self.module),
            known => known,
        };
        let outcome = self.start_with_break(first_break, seeds);
        let Some(asked) = misplacement(&outcome).filter(|wrong| wrong.is_early) else {
            return self.explain(outcome);
        };
        // The C library takes its thread block from the break, so moving one moves the other.
        let shift = self.memory.address(THREAD_POINTER).wrapping_sub(asked.address);
        let first_break = u64::from(first_break).wrapping_add(shift);
        if !(IMAGE_LIMIT.into()..=THREAD_POINTER.into()).contains(&first_break) {
            return self.explain(outcome);
        }
        self.forget()?;
        self.memory.map_mut(Map::wipe).map_err(Error::system("clear a domain"))?;
        let outcome = self.start_with_break(first_break as u32, seeds);
        if misplacement(&outcome).is_none() {
            self.module.0.first_break.store(first_break as u32, Relaxed);
        }
        self.explain(outcome)
    }

    fn explain(&self, outcome: Result<u64, Error>) -> Result<u64, Error> {
        match misplacement(&outcome) {
            Some(wrong) => Err(Error::Invalid(format!("{}: {wrong}", self.module.name()))),
            None => outcome,
        }
    }

    fn start_with_break(&mut self, first_break: u32, seeds: Seeds) -> Result<u64, Error> {
        self.memory.map_mut(|map| map.load_data(&self.module, first_break))?;
        let Seeds([random @ .., first_word]) = seeds;
        let stack = self.write_initial_stack(random)?;
        self.memory.map_mut(|map| map.shortage = None);
        self.arbiter.first_random_word = Some(first_word);
        let outcome = self.run_from_entry(stack);
        self.arbiter.first_random_word = None;
        outcome.map_err(|error| match self.memory.map(|map| map.shortage) {
            // The C library's own account of this is an exit with status 127.
            Some(errno) if self.module.kind() == Kind::Library => Error::system("start a domain")(errno),
            _ => error,
        })
    }

    /// Lays out `argc`, `argv`, the environment and the auxiliary vector, and returns their start.
    fn write_initial_stack(&mut self, random: [u64; 2]) -> Result<u64, Error> {
        let (config, image) = (&self.config, self.module.image());
        let name = [b"module".to_vec()];
        let arguments = if config.arguments.is_empty() { &name[..] } else { &config.arguments };
        let strings = || arguments.iter().chain(&config.environment);
        if strings().map(|text| text.len() + 9).sum::<usize>() > STACK_SIZE as usize / 4 {
            return Err(Error::invalid("the arguments and environment are over 2 MiB"));
        }

        let mut bytes = [random.map(u64::to_le_bytes).as_flattened(), b"x86_64\0"].concat();
        let size = bytes.len() + strings().map(|text| text.len() + 1).sum::<usize>();
        let start = (self.memory.address(STACK_TOP) - size as u64) & !7;
        let mut words = vec![arguments.len() as u64];
        for list in [arguments, &config.environment] {
            for text in list {
                words.push(start + bytes.len() as u64);
                bytes.extend(text);
                bytes.push(0);
            }
            words.push(0);
        }
        let auxiliary = [
            (libc::AT_PHDR, self.memory.address(image.program_headers())),
            (libc::AT_PHENT, size_of::<elf::ProgramHeader64<LE>>() as u64),
            (libc::AT_PHNUM, image.program_header_count().into()),
            (libc::AT_ENTRY, self.memory.address(image.entry())),
            (libc::AT_PAGESZ, PAGE_SIZE.into()),
            (libc::AT_CLKTCK, 100),
            (libc::AT_HWCAP, cpuid::answer(1, 0)[3].into()),
            (libc::AT_UID, USER),
            (libc::AT_EUID, USER),
            (libc::AT_GID, USER),
            (libc::AT_EGID, USER),
            (libc::AT_SECURE, 0),
            (libc::AT_RANDOM, start),
            (libc::AT_PLATFORM, start + size_of_val(&random) as u64),
            (libc::AT_EXECFN, words[1]),
            (libc::AT_NULL, 0),
        ];
        words.extend(auxiliary.into_iter().flat_map(|(key, value)| [key, value]));
        let words: Vec<u8> = words.into_iter().flat_map(u64::to_le_bytes).collect();
        let stack = (start - words.len() as u64) & !15;
        self.memory.write(start, &bytes)?;
        self.memory.write(stack, &words)?;
        Ok(stack)
    }
}

fn misplacement(outcome: &Result<u64, Error>) -> Option<&MisplacedThreadPointer> {
    match outcome {
        Err(Error::Host(error)) => error.downcast_ref(),
        _ => None,
    }
}

/// Leaves room for the module's thread-local data. The C library adds a surplus of its own
/// choosing, which the first start finds out.
fn guess_first_break(module: &Module) -> u32 {
    let size = ElfFile64::<LE>::parse(module.image().bytes()).ok().and_then(|file| {
        let mut headers = file.elf_program_headers().iter();
        Some(headers.find(|header| header.p_type(LE) == elf::PT_TLS)?.p_memsz(LE))
    });
    let size = size.unwrap_or(0).min((THREAD_POINTER - IMAGE_LIMIT).into()) as u32;
    THREAD_POINTER - size.next_multiple_of(PAGE_SIZE)
}
