//! Starting a module as Linux starts a process.

use std::borrow::Cow;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use object::read::elf::{ElfFile64, ProgramHeader};
use object::{LittleEndian as LE, elf};
use sfi_core::instance::Instance;
use sfi_core::owned::OwnedInstance;
use sfi_memory::{Map, STACK_SIZE, Seeds};
use sfi_module::{Error, LoadedModule, Offset};
use sfi_os::cpuid;
use sfi_verifier::Kind;
use sfi_verifier::layout::{IMAGE_LIMIT, PAGE_SIZE, STACK_TOP, THREAD_POINTER};

use crate::grants::Grants;
use crate::modes::USER;
use crate::process::MisplacedThreadPointer;
use crate::state::Call;

/// The first break that puts a module's thread pointer in its place, once known. Zero before.
#[derive(Default)]
struct FirstBreak(AtomicU32);

/// Runs the module in an empty domain until it reaches the return gate, and returns its stack
/// pointer there. The domain is left stopped.
pub fn start(instance: &mut OwnedInstance, grants: &Grants, seeds: Seeds) -> Result<u64, Error> {
    let known = instance.module().attachments().get_or_make(FirstBreak::default);
    let first_break = match known.0.load(Relaxed) {
        0 => guess_first_break(instance.module()),
        known => known,
    };
    let outcome = start_with_break(instance, grants, first_break, seeds);
    let Some(asked) = misplacement(&outcome).filter(|wrong| wrong.is_early) else {
        return explain(instance, outcome);
    };
    // The C library takes its thread block from the break, so moving one moves the other.
    let shift = instance.memory().address(Offset(THREAD_POINTER)).get().wrapping_sub(asked.address);
    let first_break = u64::from(first_break).wrapping_add(shift);
    if !(IMAGE_LIMIT.into()..=THREAD_POINTER.into()).contains(&first_break) {
        return explain(instance, outcome);
    }
    instance.forget()?;
    instance.memory_mut().map_mut(Map::wipe).map_err(Error::system("clear a domain"))?;
    let outcome = start_with_break(instance, grants, first_break as u32, seeds);
    if misplacement(&outcome).is_none() {
        known.0.store(first_break as u32, Relaxed);
    }
    explain(instance, outcome)
}

fn explain(instance: &Instance, outcome: Result<u64, Error>) -> Result<u64, Error> {
    match misplacement(&outcome) {
        Some(wrong) => Err(Error::Invalid(format!("{}: {wrong}", instance.module().name()))),
        None => outcome,
    }
}

fn start_with_break(
    instance: &mut OwnedInstance,
    grants: &Grants,
    first_break: u32,
    seeds: Seeds,
) -> Result<u64, Error> {
    instance.memory_mut().map_mut(|map| map.load_data(first_break))?;
    let Seeds([random @ .., first_word]) = seeds;
    let stack = write_initial_stack(instance, grants, random)?;
    instance.memory_mut().map_mut(|map| map.shortage = None);
    Call::new(grants, instance).state.first_random_word = Some(first_word);
    let outcome = instance.run_from_entry(stack);
    Call::new(grants, instance).state.first_random_word = None;
    outcome.map_err(|error| match instance.memory().map(|map| map.shortage) {
        // The C library's own account of this is an exit with status 127.
        Some(errno) if instance.module().kind() == Kind::Library => Error::system("start a domain")(errno),
        _ => error,
    })
}

/// Local time is the host's, unless the domain is given a zone of its own.
fn environment(grants: &Grants) -> Cow<'_, [Vec<u8>]> {
    let mut environment = Cow::from(&grants.environment);
    if !environment.iter().any(|entry| entry.starts_with(b"TZ="))
        && let Some(zone) = std::env::var_os("TZ")
    {
        environment.to_mut().push([b"TZ=", zone.as_encoded_bytes()].concat());
    }
    environment
}

/// Lays out `argc`, `argv`, the environment and the auxiliary vector, and returns their start.
fn write_initial_stack(instance: &mut Instance, grants: &Grants, random: [u64; 2]) -> Result<u64, Error> {
    let image = instance.module().image();
    let name = [b"module".to_vec()];
    let arguments = if grants.arguments.is_empty() { &name[..] } else { &grants.arguments };
    let environment = environment(grants);
    let strings = || arguments.iter().chain(&*environment);
    if strings().map(|text| text.len() + 9).sum::<usize>() > STACK_SIZE as usize / 4 {
        return Err(Error::invalid("the arguments and environment are over 2 MiB"));
    }

    let mut bytes = [random.map(u64::to_le_bytes).as_flattened(), b"x86_64\0"].concat();
    let size = bytes.len() + strings().map(|text| text.len() + 1).sum::<usize>();
    let start = (instance.memory().address(Offset(STACK_TOP)).get() - size as u64) & !7;
    let mut words = vec![arguments.len() as u64];
    for list in [arguments, &environment] {
        for text in list {
            words.push(start + bytes.len() as u64);
            bytes.extend(text);
            bytes.push(0);
        }
        words.push(0);
    }
    let auxiliary = [
        (libc::AT_PHDR, instance.memory().address(Offset(image.program_headers())).get()),
        (libc::AT_PHENT, size_of::<elf::ProgramHeader64<LE>>() as u64),
        (libc::AT_PHNUM, image.program_header_count().into()),
        (libc::AT_ENTRY, instance.memory().address(Offset(image.entry())).get()),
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
    instance.memory_mut().write(start, &bytes)?;
    instance.memory_mut().write(stack, &words)?;
    Ok(stack)
}

fn misplacement(outcome: &Result<u64, Error>) -> Option<&MisplacedThreadPointer> {
    match outcome {
        Err(Error::Host(error)) => error.downcast_ref(),
        _ => None,
    }
}

/// Leaves room for the module's thread-local data. The C library adds a surplus of its own
/// choosing, which the first start finds out.
fn guess_first_break(module: &LoadedModule) -> u32 {
    let size = ElfFile64::<LE>::parse(module.image().bytes()).ok().and_then(|file| {
        let mut headers = file.elf_program_headers().iter();
        Some(headers.find(|header| header.p_type(LE) == elf::PT_TLS)?.p_memsz(LE))
    });
    let size = size.unwrap_or(0).min((THREAD_POINTER - IMAGE_LIMIT).into()) as u32;
    THREAD_POINTER - size.next_multiple_of(PAGE_SIZE)
}
