//! Taking the place of some of the C library's functions, in a process that loaded this code too late to come first.
//!
//! The dynamic linker finds a function in the C library's symbol table, and keeps the answer in a slot of whoever
//! asked. This changes both, and no code. What has another library's answer, such as a sanitizer's, keeps it.

use std::ffi::{CStr, c_int, c_void};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::{mem, ptr, slice};

use libc::{Elf64_Phdr, Elf64_Sym, dl_phdr_info};
use object::elf;
use rustix::mm::{MprotectFlags, mprotect};

const PAGE: usize = 4096;

/// A name, and the address of the function to have it.
pub type Replacement = (&'static CStr, usize);

/// Says whether every change was made. It leaves a C library that has been redirected before.
pub fn redirect(replacements: &[Replacement]) -> bool {
    let (mut moves, mut is_whole) = (Vec::new(), true);
    for_each_object(|object| {
        let first = |name| object.definitions(name).next().map(|symbol| object.address(symbol));
        // Before glibc 2.34, libpthread has its own `sigaction`, and comes first.
        let is_glibc = first(c"gnu_get_libc_version").or_else(|| first(c"__pthread_get_minstack")).is_some();
        if !is_glibc || first(c"sigaction") != first(c"__sigaction") {
            return;
        }
        for &(name, new) in replacements {
            for symbol in object.definitions(name) {
                moves.push((name, object.address(symbol), new));
                is_whole &= object.store(symbol + mem::offset_of!(Elf64_Sym, st_value), new.wrapping_sub(object.base));
            }
        }
    });
    // Objects that are loaded from here on get the new answers, so none that is half relocated has a slot to change.
    stay_loaded();
    for_each_object(|object| {
        for (name, slot) in object.slots() {
            // SAFETY: the dynamic linker has written this aligned word, or will.
            let holds = |old| unsafe { word(slot) }.load(SeqCst) == old;
            if let Some(&(_, _, new)) = moves.iter().find(|&&(wanted, old, _)| wanted == name && holds(old)) {
                is_whole &= object.store(slot, new);
            }
        }
    });
    is_whole && !moves.is_empty()
}

/// It also waits for any `dlopen` in another thread to end.
fn stay_loaded() {
    // SAFETY: all zeros is a `Dl_info`, and nothing new is loaded.
    unsafe {
        let mut own: libc::Dl_info = mem::zeroed();
        libc::dladdr(stay_loaded as *const c_void, &mut own);
        libc::dlopen(own.dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE);
    }
}

/// None is unloaded meanwhile, and no other thread is in here.
fn for_each_object<F: FnMut(&Object)>(mut visit: F) {
    unsafe extern "C" fn each<F: FnMut(&Object)>(info: *mut dl_phdr_info, _: usize, visit: *mut c_void) -> c_int {
        // SAFETY: these are the dynamic linker's record of an object, and the closure below.
        unsafe {
            let headers = slice::from_raw_parts((*info).dlpi_phdr, (*info).dlpi_phnum.into());
            (*visit.cast::<F>())(&Object { base: (*info).dlpi_addr as usize, headers });
        }
        0
    }
    // SAFETY: `each` gets the closure that it expects.
    unsafe { libc::dl_iterate_phdr(Some(each::<F>), (&raw mut visit).cast()) };
}

/// # Safety
///
/// The word must be aligned, and stay mapped.
unsafe fn word<'a>(address: usize) -> &'a AtomicUsize {
    // SAFETY: the caller vouches that the word is aligned and stays mapped.
    unsafe { AtomicUsize::from_ptr(ptr::with_exposed_provenance_mut(address)) }
}

/// Asks the kernel, as the host may have changed what the object's headers say.
fn is_writable(address: usize) -> bool {
    let (command, unused) = (libc::FUTEX_WAKE_OP | libc::FUTEX_PRIVATE_FLAG, 0u32);
    let add_zero = libc::FUTEX_OP(libc::FUTEX_OP_ADD, 0, libc::FUTEX_OP_CMP_EQ, 0);
    // SAFETY: it atomically adds zero to the word or fails, and nobody waits on either address.
    unsafe { libc::syscall(libc::SYS_futex, &unused, command, 0, 0usize, address, add_zero) >= 0 }
}

/// A loaded object. Its tables are sound, as the dynamic linker uses them too.
struct Object<'a> {
    base: usize,
    headers: &'a [Elf64_Phdr],
}

impl Object<'_> {
    /// An element of one of its tables.
    fn read<T: Copy>(&self, table: usize, index: usize) -> T {
        // SAFETY: the methods here stay within the tables.
        unsafe { ptr::with_exposed_provenance::<T>(table).add(index).read() }
    }

    fn dynamic(&self, tag: elf::DynamicTag) -> Option<usize> {
        let header = self.headers.iter().find(|header| header.p_type == libc::PT_DYNAMIC)?;
        let entries = (0..).map(|index| self.read::<[i64; 2]>(self.base + header.p_vaddr as usize, index));
        Some(entries.take_while(|entry| entry[0] != 0).find(|entry| entry[0] == tag.0)?[1] as usize)
    }

    /// The dynamic linker adds the base in place, unless the section is read-only.
    fn table(&self, tag: elf::DynamicTag) -> Option<usize> {
        self.dynamic(tag).map(|value| if value < self.base { self.base + value } else { value })
    }

    /// Gives a symbol's name and the place of its entry, from its number.
    fn symbols<'a>(&'a self) -> impl Fn(usize) -> (&'a CStr, usize) {
        let [symbols, names] = [elf::DT_SYMTAB, elf::DT_STRTAB].map(|tag| self.table(tag).unwrap_or(0));
        move |number| {
            let name = names + self.read::<Elf64_Sym>(symbols, number).st_name as usize;
            // SAFETY: an object that has a symbol has both tables.
            (unsafe { CStr::from_ptr(ptr::with_exposed_provenance(name)) }, symbols + number * size_of::<Elf64_Sym>())
        }
    }

    fn address(&self, symbol: usize) -> usize {
        self.base.wrapping_add(self.read::<Elf64_Sym>(symbol, 0).st_value as usize)
    }

    /// The entries that define a name: one for each of its versions.
    fn definitions(&self, name: &'static CStr) -> impl Iterator<Item = usize> {
        let chain = self.table(elf::DT_GNU_HASH).and_then(|table| {
            let [bucket_count, first, filter_size, _] = self.read::<[u32; 4]>(table, 0).map(|field| field as usize);
            let buckets = table + 16 + 8 * filter_size;
            let bucket = (elf::gnu_hash(name.to_bytes()) as usize).checked_rem(bucket_count)?;
            let start = Some(self.read::<u32>(buckets, bucket) as usize).filter(|&start| start != 0);
            let is_last = move |number: usize| self.read::<u32>(buckets, bucket_count + number - first) & 1 != 0;
            Some(std::iter::successors(start, move |&number| (!is_last(number)).then_some(number + 1)))
        });
        chain.into_iter().flatten().map(self.symbols()).filter(move |symbol| symbol.0 == name).map(|symbol| symbol.1)
    }

    /// The words that get a symbol's address, with its name.
    fn slots(&self) -> impl Iterator<Item = (&CStr, usize)> {
        let relative = self.dynamic(elf::DT_RELACOUNT).unwrap_or(0);
        let tables = [(elf::DT_RELA, elf::DT_RELASZ, relative), (elf::DT_JMPREL, elf::DT_PLTRELSZ, 0)];
        let relocations = tables.into_iter().filter_map(move |(table, size, first)| {
            let (table, count) = (self.table(table)?, self.dynamic(size)? / size_of::<[usize; 3]>());
            Some((first..count).map(move |index| self.read::<[usize; 3]>(table, index)))
        });
        let (kinds, symbol) = ([elf::R_X86_64_64, elf::R_X86_64_GLOB_DAT, elf::R_X86_64_JUMP_SLOT], self.symbols());
        (relocations.flatten())
            .filter(move |&[place, info, _]| kinds.contains(&elf::RelocationType(info as u32)) && place % 8 == 0)
            .map(move |[place, info, _]| (symbol(info >> 32).0, self.base + place))
    }

    /// Changes a word, and leaves its page's protection as it was.
    fn store(&self, address: usize, value: usize) -> bool {
        let covers =
            |header: &&Elf64_Phdr| ((address - self.base) as u64).wrapping_sub(header.p_vaddr) < header.p_memsz;
        let Some(segment) = self.headers.iter().filter(covers).find(|header| header.p_type == libc::PT_LOAD) else {
            return false;
        };
        let is_shut = !is_writable(address);
        let mut usual = MprotectFlags::READ;
        usual.set(MprotectFlags::EXEC, segment.p_flags & libc::PF_X != 0);
        // SAFETY: the page stays as accessible as it was, and the word gets a function of the same type.
        unsafe {
            let protect =
                |flags| mprotect(ptr::with_exposed_provenance_mut(address & !(PAGE - 1)), PAGE, flags).is_ok();
            if is_shut && !protect(usual | MprotectFlags::WRITE) {
                return false;
            }
            word(address).store(value, SeqCst);
            !is_shut || protect(usual)
        }
    }
}
