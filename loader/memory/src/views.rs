//! The host's checked access to a domain's memory.
//!
//! Some memory is *volatile*: another thread or domain may write it at any moment. That is all of a
//! domain with threads, and every window. No Rust reference to it is ever made.

use std::arch::asm;
use std::ffi::{CStr, CString};
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use sfi_module::{Error, HostAddress};
use sfi_os::sync::locked;
use sfi_verifier::layout::PAGE_SIZE;

use crate::areas::{STACK_PAGES, overlap};
use crate::extents::Protection;
use crate::map::{Map, Window};
use crate::memory::{Keeper, Memory};
use crate::pinned::{Keeps, Pin, Pinned};
use crate::volatile::copy_volatile;

/// Bytes that have been checked.
pub(crate) struct Place<'a> {
    pub pointer: *mut u8,
    window: Option<&'a Window>,
    is_volatile: bool,
}

impl Place<'_> {
    /// # Safety
    ///
    /// This must be one end of the copy, and the other must be good.
    #[inline]
    unsafe fn copy(&self, from: *const u8, to: *mut u8, length: usize) {
        // SAFETY: this end was checked, and the caller vouches for the other.
        unsafe { if self.is_volatile { copy_volatile(from, to, length) } else { ptr::copy(from, to, length) } }
    }
}

#[cold]
fn bad_range(address: u64, length: usize, least: Protection) -> Error {
    Error::BadRange {
        address,
        length,
        wanted: if least == Protection::Write { "writable" } else { "readable" },
        about: "",
    }
}

#[inline(always)]
fn span(start: u32, length: usize) -> Option<Range<u32>> {
    Some(start..start.checked_add(length.try_into().ok()?)?)
}

impl Map {
    /// A range that is not empty, and that is all in the domain's own pages with at least this protection.
    #[inline]
    fn own_place(&self, address: u64, length: usize, least: Protection) -> Option<Place<'_>> {
        let range = span(self.space.offset(address)?, length).filter(|range| !range.is_empty())?;
        // The stack is always there, and most arguments lie in it.
        let is_there = STACK_PAGES.start <= range.start && range.end <= STACK_PAGES.end
            || self.extents.reach(range.clone(), least) == range.end
            || self.paging.is_open(&range);
        is_there.then(|| Place {
            pointer: self.space.pointer(range.start),
            window: None,
            is_volatile: self.has_threads,
        })
    }

    /// A range that is all in the domain and has at least this protection. An empty one may be anywhere.
    fn check(&self, address: u64, length: usize, least: Protection) -> Result<Place<'_>, Error> {
        if length == 0 {
            return Ok(Place { pointer: NonNull::dangling().as_ptr(), window: None, is_volatile: false });
        }
        if let Some(place) = self.own_place(address, length, least) {
            return Ok(place);
        }
        // A pointer into a shared region may be any sharer's.
        let window = span(address as u32, length).and_then(|range| self.window_over(range, least));
        let window = window.ok_or_else(|| bad_range(address, length, least))?;
        Ok(Place { pointer: window.region.pointer(address as u32), window: Some(window), is_volatile: true })
    }

    /// How much is readable from an address, up to `limit`.
    fn readable(&self, address: u64, limit: usize) -> usize {
        let start = address as u32;
        let end = start.saturating_add(limit.try_into().unwrap_or(u32::MAX));
        let reach = match self.window_over(start..start.saturating_add(1), Protection::Read) {
            Some(window) => window.pages.end.min(end),
            None if self.space.offset(address).is_some() => {
                self.extents.reach(start..end, Protection::Read).max(self.paging.reach(start..end))
            }
            None => start,
        };
        (reach - start) as usize
    }

    /// The domain's own pages, while none of its threads runs.
    pub(crate) fn bytes(&self, range: Range<u32>) -> Result<&[u8], Error> {
        let pointer = self.own(&range, Protection::Read)?;
        // SAFETY: the pages are readable, and changing them takes `&mut self`.
        Ok(unsafe { std::slice::from_raw_parts(pointer, range.len()) })
    }

    pub(crate) fn bytes_mut(&mut self, range: Range<u32>) -> Result<&mut [u8], Error> {
        let pointer = self.own(&range, Protection::Write)?;
        // SAFETY: the pages are writable, and `&mut self` excludes other views.
        Ok(unsafe { std::slice::from_raw_parts_mut(pointer, range.len()) })
    }

    pub(crate) fn put(&mut self, offset: u32, bytes: &[u8]) -> Result<(), Error> {
        self.bytes_mut(offset..offset + bytes.len() as u32)?.copy_from_slice(bytes);
        Ok(())
    }

    fn own(&self, range: &Range<u32>, least: Protection) -> Result<*mut u8, Error> {
        if self.extents.reach(range.clone(), least) != range.end {
            return Err(bad_range(self.address(range.start), range.len(), least));
        }
        Ok(self.space.pointer(range.start))
    }

    /// Between pages that are apart.
    pub(crate) fn copy_within(&mut self, from: u32, to: u32, length: u32) -> Result<(), Error> {
        let from = self.own(&(from..from + length), Protection::Read)?;
        let to = self.own(&(to..to + length), Protection::Write)?;
        // SAFETY: both were checked.
        unsafe { copy_volatile(from, to, length as usize) };
        Ok(())
    }

    /// Writes zeros to whole pages.
    pub(crate) fn clear(&mut self, pages: Range<u32>) -> Result<(), Error> {
        static ZEROS: [u8; PAGE_SIZE as usize] = [0; _];
        pages.step_by(ZEROS.len()).try_for_each(|start| self.fill_page(start, &ZEROS))
    }

    pub(crate) fn fill_page(&mut self, start: u32, bytes: &[u8; PAGE_SIZE as usize]) -> Result<(), Error> {
        let page = self.own(&(start..start + PAGE_SIZE), Protection::Write)?;
        // SAFETY: the page was checked.
        unsafe { copy_volatile(bytes.as_ptr(), page, bytes.len()) };
        Ok(())
    }

    fn pin(&self, place: &Place, address: u64, length: usize, is_borrowed: bool) -> Pinned {
        let keeps = match place.window {
            Some(window) => Keeps::Region(window.region.clone()),
            None if length == 0 || is_borrowed && !self.has_threads => Keeps::Nothing,
            None => {
                let pin = Arc::new(Pin { bytes: address as u32..address as u32 + length as u32, is_borrowed });
                let mut pins = locked(&self.pins);
                if pins.len() == pins.capacity() {
                    pins.retain(|pin| pin.strong_count() > 0);
                }
                pins.push(Arc::downgrade(&pin));
                Keeps::Pages(self.space.clone(), pin)
            }
        };
        Pinned { address: HostAddress::of(place.pointer), length, _keeps: keeps }
    }

    pub fn is_pinned(&self, pages: &Range<u32>) -> bool {
        self.has_pin(|pin| overlap(&pin.bytes, pages))
    }

    /// Whether someone who is not inside the domain may write it.
    pub fn has_other_writers(&self) -> bool {
        self.has_writable_window() || self.has_pin(|_| true)
    }

    /// One that would outlast the domain's threads.
    pub fn has_lasting_pin(&self) -> bool {
        self.has_pin(|pin| !pin.is_borrowed)
    }

    fn has_pin(&self, wanted: impl Fn(&Pin) -> bool) -> bool {
        let pins = locked(&self.pins);
        pins.iter().filter_map(|pin| pin.upgrade()).any(|pin| wanted(&pin))
    }
}

impl Memory {
    /// The bytes at an address in the domain. An empty view may have any address.
    ///
    /// Of a domain with threads or a shared region it is a copy, which is kept until the domain next runs.
    #[inline]
    pub fn view(&self, address: u64, length: usize) -> Result<&[u8], Error> {
        match self.steady(address, length, Protection::Read)? {
            // SAFETY: the pages are readable. Running the domain or changing them takes `&mut self`.
            Some(pointer) => Ok(unsafe { std::slice::from_raw_parts(pointer, length) }),
            None => Ok(self.keep(self.read_vec(address, length)?)),
        }
    }

    /// It fails for a domain with threads, and for a shared region.
    #[inline]
    pub fn view_mut(&mut self, address: u64, length: usize) -> Result<&mut [u8], Error> {
        let pointer = self.steady(address, length, Protection::Write)?;
        let pointer = pointer.ok_or_else(|| Error::invalid("others can write this memory, so it must be copied"))?;
        // SAFETY: the pages are writable, and `&mut self` excludes the domain and other views.
        Ok(unsafe { std::slice::from_raw_parts_mut(pointer, length) })
    }

    /// Runs `body` on a range that has been checked.
    #[inline]
    fn checked<T>(
        &self,
        address: u64,
        length: usize,
        least: Protection,
        body: impl FnOnce(&Map, &Place) -> T,
    ) -> Result<T, Error> {
        match &self.map {
            Keeper::Alone(map) if let Some(place) = map.own_place(address, length, least) => Ok(body(map, &place)),
            _ => self.checked_in_full(address, length, least, body),
        }
    }

    /// The same for any range, having asked the pager for any of it that is closed.
    #[inline(never)]
    fn checked_in_full<T>(
        &self,
        address: u64,
        length: usize,
        least: Protection,
        body: impl FnOnce(&Map, &Place) -> T,
    ) -> Result<T, Error> {
        // Another thread may close the pages again at once, though hardly time after time.
        let (mut body, mut tries) = (Some(body), 0..8);
        loop {
            let run = |map: &Map| {
                let place = map.check(address, length, least)?;
                Ok(body.take().expect("the loop ends once it has run")(map, &place))
            };
            match self.map(run) {
                Err(_) if tries.next().is_some() && self.page_in(address, length) => {}
                outcome => return outcome,
            }
        }
    }

    /// None if the bytes are volatile.
    #[inline]
    fn steady(&self, address: u64, length: usize, least: Protection) -> Result<Option<*mut u8>, Error> {
        self.checked(address, length, least, |_, place| (!place.is_volatile).then_some(place.pointer))
    }

    #[cold]
    fn keep(&self, bytes: Vec<u8>) -> &[u8] {
        let mut copies = locked(&self.copies);
        copies.push(bytes.into());
        self.has_views.store(true, Relaxed);
        // SAFETY: the box's content does not move, and only `end_views` drops it, with `&mut self`.
        unsafe { &*ptr::from_ref::<[u8]>(&copies[copies.len() - 1]) }
    }

    /// Lets go of what was kept for views, as the domain is about to run.
    #[inline(always)]
    #[doc(hidden)]
    pub fn end_views(&mut self) {
        if self.has_views.load(Relaxed) {
            self.drop_views();
        }
    }

    fn drop_views(&mut self) {
        if !self.is_contested {
            self.copies.get_mut().clear();
            self.held.clear();
            self.in_kernel.get_mut().clear();
            self.has_views.store(false, Relaxed);
        }
    }

    /// For when the domain has no other user.
    #[doc(hidden)]
    pub fn end_every_view(&mut self) {
        self.is_contested = false;
        self.end_views();
    }

    /// Whether a range is, at this moment, all readable or all writable.
    pub fn check_range(&self, address: u64, length: usize, writable: bool) -> Result<(), Error> {
        self.steady(address, length, Protection::allowing(writable)).map(drop)
    }

    /// Whether a pointer, from any sharer, is into a region that the domain has.
    pub fn is_shared(&self, pointer: u64) -> bool {
        self.map(|map| map.has_window_in(&(pointer as u32..(pointer as u32).saturating_add(1))))
    }

    #[inline]
    pub fn read<const N: usize>(&self, address: u64) -> Result<[u8; N], Error> {
        let mut bytes = [0; N];
        self.read_into(address, &mut bytes).map(|()| bytes)
    }

    /// The quickest way to read a few bytes, zero-extended. None says only that [`read_into`](Self::read_into) must do it.
    #[inline(always)]
    #[doc(hidden)]
    pub fn peek(&self, address: u64, length: u32) -> Option<u64> {
        let start = self.space.offset(address)?;
        let word = start..start.checked_add(8)?;
        let read = |map: &Map| {
            (map.extents.reach(word.clone(), Protection::Read) == word.end).then(|| {
                let bytes: u64;
                // SAFETY: all eight bytes are readable, and the map cannot change.
                unsafe {
                    asm!("mov {}, [{}]", lateout(reg) bytes, in(reg) self.space.pointer(start),
                        options(nostack, readonly, preserves_flags));
                }
                bytes & u64::MAX.unbounded_shr(64 - 8 * length.min(8))
            })
        };
        self.map(read)
    }

    #[inline]
    pub fn read_into(&self, address: u64, bytes: &mut [u8]) -> Result<(), Error> {
        // SAFETY: the place is checked, and the map cannot change.
        self.checked(address, bytes.len(), Protection::Read, |_, place| unsafe {
            place.copy(place.pointer, bytes.as_mut_ptr(), bytes.len())
        })
    }

    pub fn read_vec(&self, address: u64, length: usize) -> Result<Vec<u8>, Error> {
        self.steady(address, length, Protection::Read)?;
        let mut bytes = vec![0; length];
        self.read_into(address, &mut bytes).map(|()| bytes)
    }

    #[inline]
    pub fn write(&mut self, address: u64, bytes: &[u8]) -> Result<(), Error> {
        // SAFETY: the place is checked, and `bytes` is as long.
        self.store(address, bytes.len(), |place| unsafe { place.copy(bytes.as_ptr(), place.pointer, bytes.len()) })
    }

    /// With a zero after them.
    #[inline]
    pub fn write_string(&mut self, address: u64, bytes: &[u8]) -> Result<(), Error> {
        // SAFETY: the place is checked, and is one byte longer than `bytes`.
        self.store(address, bytes.len() + 1, |place| unsafe {
            place.copy(bytes.as_ptr(), place.pointer, bytes.len());
            place.pointer.add(bytes.len()).write_volatile(0);
        })
    }

    pub fn fill(&mut self, address: u64, length: usize, byte: u8) -> Result<(), Error> {
        // SAFETY: the place is checked.
        self.store(address, length, |place| unsafe {
            asm!("rep stosb", in("al") byte, inout("rdi") place.pointer => _, inout("rcx") length => _,
                options(nostack, preserves_flags));
        })
    }

    /// Copies straight from another domain.
    pub fn copy_from(&mut self, to: u64, other: &Memory, from: u64, length: usize) -> Result<(), Error> {
        if let Some(from) = other.steady(from, length, Protection::Read)? {
            // SAFETY: both ends are checked, and `other` stays borrowed.
            return self.store(to, length, |place| unsafe { place.copy(from, place.pointer, length) });
        }
        let from = other.hold(from, length, false)?;
        // SAFETY: both ends are checked, and `from` keeps its pages mapped.
        self.store(to, length, |place| unsafe { copy_volatile(from.as_ptr().cast(), place.pointer, length) })
    }

    #[inline]
    pub(crate) fn store<T>(&mut self, address: u64, length: usize, body: impl FnOnce(&Place) -> T) -> Result<T, Error> {
        self.checked(address, length, Protection::Write, |_, place| body(place))
    }

    /// The string at an address. It is an error if its zero byte is not among the first `limit`.
    pub fn c_string(&self, address: u64, limit: usize) -> Result<&CStr, Error> {
        self.page_in_string(address, limit);
        let length = self.map(|map| map.readable(address, limit));
        let bytes = match self.steady(address, length, Protection::Read) {
            Ok(Some(_)) => self.view(address, length)?,
            _ => self.keep(self.read_string(address, limit)?.into_bytes_with_nul()),
        };
        CStr::from_bytes_until_nul(bytes).map_err(|_| unterminated(address, length))
    }

    /// Of the [string](Self::c_string) at an address, without its zero byte.
    pub fn string_length(&self, address: u64, limit: usize) -> Result<usize, Error> {
        match self.steady(address, 1, Protection::Read) {
            Ok(Some(_)) => self.c_string(address, limit).map(CStr::count_bytes),
            _ => self.read_string(address, limit).map(|text| text.count_bytes()),
        }
    }

    /// A copy of the [string](Self::c_string) at an address.
    pub fn read_string(&self, address: u64, limit: usize) -> Result<CString, Error> {
        self.page_in_string(address, limit);
        let (mut bytes, most) = (Vec::new(), self.map(|map| map.readable(address, limit)));
        while bytes.len() < most {
            let done = bytes.len();
            bytes.resize(most.min(2 * done + 256), 0);
            self.read_into(address + done as u64, &mut bytes[done..])?;
            if let Ok(text) = CStr::from_bytes_until_nul(&bytes) {
                return Ok(text.into());
            }
        }
        Err(unterminated(address, most))
    }

    /// As much of a range as is readable from its start.
    #[doc(hidden)]
    pub fn view_up_to(&self, address: u64, limit: usize) -> &[u8] {
        self.view(address, self.map(|map| map.readable(address, limit))).unwrap_or_default()
    }

    /// The bytes themselves, even where others can write them. They stay mapped until this thread
    /// next runs the domain, and must not be used after that. For longer, [`pin`](Self::pin) them.
    pub fn raw_view(&mut self, address: u64, length: usize, writable: bool) -> Result<*mut u8, Error> {
        let held = self.hold(address, length, writable)?;
        if writable && let Keeper::Alone(map) = &mut self.map {
            map.expose_in_case(&held.offsets())?;
        }
        let pointer = held.as_ptr().cast();
        if matches!(self.map, Keeper::Common(_)) || matches!(held._keeps, Keeps::Region(_)) {
            self.held.push(held);
            self.has_views.store(true, Relaxed);
        }
        Ok(pointer)
    }

    /// For a system call: opens any pages of an arena, and keeps other threads from closing them until it has ended.
    pub(crate) fn open_for_kernel(&self, address: u64, length: usize) -> Result<(), Error> {
        if self.has_threads() && self.is_in_arena(address) {
            let held = self.hold(address, length, false)?;
            locked(&self.in_kernel).push(held);
            self.has_views.store(true, Relaxed);
        }
        Ok(())
    }

    /// Good for as long as `self` stays borrowed, too.
    fn hold(&self, address: u64, length: usize, writable: bool) -> Result<Pinned, Error> {
        self.checked(address, length, Protection::allowing(writable), |map, place| {
            map.pin(place, address, length, true)
        })
    }

    /// For writable views that outlive a borrow, such as a buffer in another language.
    ///
    /// A view of the domain's own stack slows its returns until the next reset, so copy to and from there.
    pub fn pin(&mut self, address: u64, length: usize) -> Result<Pinned, Error> {
        let pinned =
            self.checked(address, length, Protection::Write, |map, place| map.pin(place, address, length, false))?;
        if let Keeper::Alone(map) = &mut self.map {
            map.expose(&pinned.offsets())?;
        }
        self.has_new_writer = true;
        Ok(pinned)
    }
}

fn unterminated(address: u64, readable: usize) -> Error {
    Error::BadRange { address, length: readable + 1, wanted: "zero-terminated, readable", about: "" }
}
