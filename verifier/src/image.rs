//! The steps of verification, and the proof that a module has passed them.

use std::fmt;
use std::ops::Range;

use bytes::Bytes;
use object::LittleEndian as LE;
use object::read::elf::FileHeader;

use crate::code::Findings;
use crate::elf::{Elf, Extent};
use crate::layout::{GATE_AREA_SIZE, IMAGE_START, RETURN_SITE};
use crate::limits::MAX_FILE_SIZE;
use crate::notes::{Claim, NO_NOTE, Notes};
use crate::pieces::{self, AllProcessors, Workers};
use crate::report::{Report, quote};
use crate::{Export, ExportKind, Kind, Mode, Protect, Rejection, Rule, Segment, VectorRegisters};

/// Verifies a module for a host that accepts nothing weaker than `weakest`.
///
/// The code is held to the protection that the module claims, once the host accepts that claim.
pub fn verify(bytes: Vec<u8>, weakest: Protect) -> Result<VerifiedImage, Rejection> {
    verify_with(bytes.into(), weakest, &AllProcessors)
}

/// The same, for a caller that has its own way to hold the bytes or to make threads.
pub fn verify_with(bytes: Bytes, weakest: Protect, workers: &dyn Workers) -> Result<VerifiedImage, Rejection> {
    let elf = Elf::parse(&bytes)?;
    let mut report = Report::default();
    if !report.within(bytes.len(), MAX_FILE_SIZE as usize, "bytes") || !elf.has_few_program_headers(&mut report) {
        return Err(report.into_rejection());
    }
    let notes = Notes::read(&elf, &mut report);
    if !notes.has_module_note && report.is_clean() {
        return Err(Rejection::NotAModule(NO_NOTE));
    }

    elf.check_header(&mut report);
    let symbols = elf.symbols(&mut report);
    let segments = elf.loadable_segments(&mut report);
    let (Some([read_only, code, data @ ..]), Some(claim)) = (segments.as_deref(), notes.claim) else {
        return Err(report.into_rejection());
    };
    Notes::check_placement(&elf, read_only.memory_size, &mut report);
    report.require(
        claim.protect == Protect::All || weakest == Protect::Writes,
        Rule::WeakPolicy,
        "the module guards only writes, so it could read its host; --protect writes accepts that",
    );
    if !report.is_clean() {
        return Err(report.into_rejection());
    }

    let findings = pieces::check(code.segment(&bytes), claim, workers, &mut report);
    let end = data.last().unwrap_or(code).end();
    let entry = elf.header.e_entry(LE).saturating_add(IMAGE_START.into());
    report.require(findings.targets.contains(entry), Rule::EntryPoint, "the entry point is not a legal target");
    for export in &notes.exports {
        let (holds, fault) = match export.kind {
            ExportKind::Function => (findings.targets.contains(export.offset.into()), "is not a legal target"),
            ExportKind::Data => ((IMAGE_START..=end).contains(&export.offset), "is outside the image"),
        };
        if !holds {
            report.file(Rule::Export, &format!("the export `{}` {fault}", quote(export.name.as_bytes())));
        }
    }
    if !report.is_clean() {
        report.describe_instructions(code.segment(&bytes), symbols.in_code());
        return Err(report.into_rejection());
    }

    Ok(VerifiedImage {
        entry: entry as u32,
        program_headers: IMAGE_START + elf.header.e_phoff(LE) as u32,
        program_header_count: elf.header.e_phnum(LE),
        exports: notes.exports,
        imports: notes.imports,
        bytes,
        read_only: read_only.clone(),
        code: code.clone(),
        data: data.into(),
        end,
        claim,
        findings,
    })
}

/// A module that [`verify`] accepted. It owns the bytes, so they cannot change afterwards.
///
/// Every address is an offset from the domain's base.
pub struct VerifiedImage {
    bytes: Bytes,
    read_only: Extent,
    code: Extent,
    data: Vec<Extent>,
    end: u32,
    entry: u32,
    program_headers: u32,
    program_header_count: u16,
    claim: Claim,
    findings: Findings,
    exports: Vec<Export>,
    imports: Vec<String>,
}

impl VerifiedImage {
    /// The whole file. What lies outside the segments, such as symbols and DWARF, is untrusted.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn into_bytes(self) -> Vec<u8> {
        self.bytes.into()
    }

    pub fn read_only(&self) -> Segment<'_> {
        self.read_only.segment(&self.bytes)
    }

    /// One or more whole pages, with no zero-filled tail.
    pub fn code(&self) -> Segment<'_> {
        self.code.segment(&self.bytes)
    }

    /// One or more segments, in order, after the code and on pages of their own. The first is writable.
    pub fn data(&self) -> impl Iterator<Item = Segment<'_>> {
        self.data.iter().map(|extent| extent.segment(&self.bytes))
    }

    /// From the start of the first data segment to the end of the last.
    pub fn data_span(&self) -> Range<u32> {
        self.data[0].offset..self.end
    }

    /// A legal target.
    pub fn entry(&self) -> u32 {
        self.entry
    }

    /// Where the program headers are, in the read-only segment.
    pub fn program_headers(&self) -> u32 {
        self.program_headers
    }

    pub fn program_header_count(&self) -> u16 {
        self.program_header_count
    }

    /// The start of the gate area, which shares no page with a segment.
    pub fn gate_area(&self) -> u32 {
        self.code.offset - GATE_AREA_SIZE
    }

    /// The target map's bytes from [`gate_area`](Self::gate_area) to the end of the code, some at a time.
    ///
    /// Every jump table entry is a legal target, so the loader must fill them all.
    pub fn target_map(&self) -> impl Iterator<Item = Vec<u8>> {
        self.findings.targets.chunks()
    }

    pub fn is_target(&self, offset: u32) -> bool {
        self.findings.targets.contains(offset.into())
    }

    /// Whether a return may go there, in a module with threads. `%r11` must then hold a stack pointer in the domain.
    pub fn is_return_site(&self, offset: u32) -> bool {
        self.findings.targets.get(offset.into()) == RETURN_SITE
    }

    /// The first page where an instruction starts that [uses lazy state](crate::forms::uses_lazy_state).
    pub fn first_lazy_page(&self) -> Option<u32> {
        self.findings.first_lazy_page
    }

    /// The vector registers that the code can name.
    pub fn vector_registers(&self) -> VectorRegisters {
        self.findings.facts.vector_registers()
    }

    /// Whether each write to `%rsp` is first compared with the [stack limit](crate::layout::STACK_LIMIT_SLOT).
    /// It means nothing with threads.
    pub fn heeds_stack_limit(&self) -> bool {
        self.findings.heeds_stack_limit
    }

    /// With threads, whether every return hops to the [host's stack](crate::layout::private::HOST_STACK), where a
    /// signal frame does no harm. Otherwise one could land on the host's thread-local data.
    pub fn returns_on_host_stack(&self) -> bool {
        self.findings.returns_on_host_stack
    }

    /// The bytes of [`code`](Self::code), with the check of each return guard made to fail. Without threads no `ret`
    /// can then run, and the module returns by a checked jump.
    ///
    /// They are as safe as the code: a branch that might have been taken now always is, and the targets are the same.
    pub fn code_without_returns(&self) -> Vec<u8> {
        const NOP: u8 = 0x90;
        const SHORT_JUMP: u8 = 0xeb;
        const NEAR_JUMP: u8 = 0xe9;
        let Segment { offset, bytes, .. } = self.code();
        let mut code = bytes.to_vec();
        for check in &self.findings.return_checks {
            let jump = &mut code[(check.start - offset) as usize..(check.end - offset) as usize];
            // Either form of `jbe` may have a REX prefix. The displacement stays, at the end.
            let (opcode, displacement_size) = if jump.len() < 6 { (SHORT_JUMP, 1) } else { (NEAR_JUMP, 4) };
            let opcode_at = jump.len() - displacement_size - 1;
            jump[..opcode_at].fill(NOP);
            jump[opcode_at] = opcode;
        }
        code
    }

    /// The version of the module's format. No rule depends on it.
    pub fn format_version(&self) -> u32 {
        self.claim.version
    }

    /// The module's claim, which nothing checks or depends on.
    pub fn mode(&self) -> Mode {
        self.claim.mode
    }

    /// The protection that was verified.
    pub fn protect(&self) -> Protect {
        self.claim.protect
    }

    /// Whether the code passed the stricter rules, which hold while other threads write the domain.
    pub fn has_threads(&self) -> bool {
        self.claim.threads
    }

    pub fn kind(&self) -> Kind {
        self.claim.kind
    }

    pub fn exports(&self) -> &[Export] {
        &self.exports
    }

    /// Distinct, untrusted names, in the jump table's order. They all fit in it.
    pub fn imports(&self) -> &[String] {
        &self.imports
    }
}

impl fmt::Debug for VerifiedImage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("VerifiedImage")
            .field("protect", &self.protect())
            .field("kind", &self.kind())
            .field("code_size", &self.code.memory_size)
            .finish_non_exhaustive()
    }
}
