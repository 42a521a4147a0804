//! A function's exception table: its language-specific data area, in the format of gcc and LLVM.

use anyhow::{Context, Result, bail, ensure};
use gimli::{DwEhPe, LittleEndian, Reader};

use super::Bytes;
use crate::elf::{Object, Place};

pub struct ExceptionTable {
    pub place: Place,
    pub function: Place,
    pub header: Header,
}

/// The part of a table that depends on the code.
pub struct Header {
    pub type_encoding: u8,
    pub call_sites: Vec<CallSite>,
    /// Where the call sites end, and the actions start.
    pub end: usize,
    /// From `end` to the base of the type table.
    pub types_distance: u64,
}

/// The offsets are from the function's start.
pub struct CallSite {
    pub start: u64,
    pub length: u64,
    /// Zero if there is none.
    pub landing_pad: u64,
    pub action: u64,
}

impl Header {
    pub fn read(section: &[u8], offset: usize) -> Result<Self> {
        let whole = Bytes::new(section, LittleEndian);
        let mut rest = whole;
        rest.skip(offset)?;
        ensure!(
            DwEhPe(rest.read_u8()?).is_absent(),
            "its landing pads are in another section; build without -fbasic-block-sections or -fsplit-machine-functions"
        );
        let type_encoding = rest.read_u8()?;
        let types = match DwEhPe(type_encoding).is_absent() {
            true => None,
            false => Some(rest.read_uleb128()?.saturating_add(rest.offset_from(whole) as u64)),
        };
        let encoding = DwEhPe(rest.read_u8()?);
        let size = rest.read_uleb128()?;
        let mut sites = rest.split(size as usize)?;
        let end = rest.offset_from(whole);

        let mut call_sites = Vec::new();
        while !sites.is_empty() {
            let mut offset = || read_offset(&mut sites, encoding);
            let (start, length, landing_pad) = (offset()?, offset()?, offset()?);
            call_sites.push(CallSite { start, length, landing_pad, action: sites.read_uleb128()? });
        }
        let types_distance =
            types.map_or(Some(0), |base| base.checked_sub(end as u64).filter(|_| base <= whole.len() as u64));
        let types_distance = types_distance.context("its type table is out of place")?;
        Ok(Self { type_encoding, call_sites, end, types_distance })
    }
}

/// One of a call site's three distances.
pub fn read_offset(sites: &mut Bytes, encoding: DwEhPe) -> Result<u64> {
    let signed = |value: i64| u64::try_from(value).ok().context("a call site lies before its function");
    match encoding {
        gimli::DW_EH_PE_uleb128 => Ok(sites.read_uleb128()?),
        gimli::DW_EH_PE_udata2 => Ok(sites.read_u16()?.into()),
        gimli::DW_EH_PE_udata4 => Ok(sites.read_u32()?.into()),
        gimli::DW_EH_PE_udata8 | gimli::DW_EH_PE_absptr => Ok(sites.read_u64()?),
        gimli::DW_EH_PE_sleb128 => signed(sites.read_sleb128()?),
        gimli::DW_EH_PE_sdata2 => signed(sites.read_i16()?.into()),
        gimli::DW_EH_PE_sdata4 => signed(sites.read_i32()?.into()),
        gimli::DW_EH_PE_sdata8 => signed(sites.read_i64()?),
        _ => bail!("call site encoding {:#x}", encoding.0),
    }
}

impl ExceptionTable {
    pub fn read(object: &Object, place: Place, function: Place) -> Result<Self> {
        let section = &object[place.section];
        ensure!(!section.is_code() && !super::is_eh_frame(section), "it is not in a section of its own kind");
        let header = Header::read(&section.data, place.offset as usize)?;
        let relocations = section.relocations_in(place.offset as u64, header.end as u64);
        ensure!(relocations.is_empty(), "its call sites have relocations");
        Ok(Self { place, function, header })
    }

    /// Of the part that depends on the code.
    pub fn size(&self) -> usize {
        self.header.end - self.place.offset as usize
    }

    pub fn landing_pads(&self) -> impl Iterator<Item = Place> {
        let sites = self.header.call_sites.iter().filter(|site| site.landing_pad != 0);
        sites.map(|site| Place { offset: self.old_offset(site.landing_pad), ..self.function })
    }

    pub fn old_offset(&self, distance: u64) -> i64 {
        self.function.offset.saturating_add_unsigned(distance)
    }
}
