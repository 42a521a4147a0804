//! The smallest module around some code: a library whose one function, `start`, is that code.

use sfi_verifier::layout::{
    FORMAT_VERSION, GATE_AREA_SIZE, IMAGE_START, JUMP_TABLE_OFFSET, NOTE_EXPORT, NOTE_IMPORT, NOTE_MODULE, PAGE_SIZE,
};
use sfi_verifier::{Kind, Mode, Protect};

const PAGE: usize = PAGE_SIZE as usize;
const NOTES: usize = 0x200;

// Domain offsets.
pub const CODE: u64 = (IMAGE_START + PAGE_SIZE + GATE_AREA_SIZE) as u64;
pub const JUMP_TABLE: u64 = CODE - (GATE_AREA_SIZE - JUMP_TABLE_OFFSET) as u64;
pub const DATA: u64 = IMAGE_START as u64 + (64 << 20);
pub const DATA_SIZE: u64 = 64 << 10;

/// `ud1 0(%rax,%rax),%eax`: it traps like `int3`, and a page of it is verified in an eighth of the time.
const FILLER: [u8; 8] = [0x0f, 0xb9, 0x84, 0, 0, 0, 0, 0];
const INT3: u8 = 0xcc;
const JMP: u8 = 0xe9;

pub fn build(code: &[u8], protect: Protect, threads: bool) -> Vec<u8> {
    let address = |offset: u64| offset - u64::from(IMAGE_START);
    let mut notes = Vec::new();
    let policy = [Mode::Sandbox as u8, protect as u8, threads.into(), Kind::Library as u8];
    add_note(&mut notes, NOTE_MODULE, &[&FORMAT_VERSION.to_le_bytes(), &policy]);
    let distance = address(CODE) as u32 - (NOTES + notes.len() + 16) as u32;
    add_note(&mut notes, NOTE_EXPORT, &[&distance.to_le_bytes(), &[0; 4], b"start\0"]);
    add_note(&mut notes, NOTE_IMPORT, &[b"host\0"]);

    // Enough single bytes follow the code for the decoder to fall into step with the filler.
    let mut code = code.to_vec();
    code.resize((code.len() + 16).next_multiple_of(FILLER.len()), INT3);
    while !(code.len() + FILLER.len()).is_multiple_of(PAGE) {
        code.extend(FILLER);
    }

    // All that the start-up code does is jump to the return gate.
    let entry = CODE + code.len() as u64;
    code.push(JMP);
    code.extend((JUMP_TABLE.wrapping_sub(entry + 5) as u32).to_le_bytes());
    code.extend([INT3; 3]);

    let mut file = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0\x03\0\x3e\0\x01\0\0\0".to_vec();
    file.extend([address(entry), 64, 0].map(u64::to_le_bytes).concat());
    file.extend([0, 0, 64, 56, 4, 64, 0, 0].map(u16::to_le_bytes).concat());
    let [page, code_size, notes_at, notes_size] = [PAGE, code.len(), NOTES, notes.len()].map(|n| n as u64);
    for (kind, flags, offset, address, file_size, memory_size, align) in [
        (1, 4, 0, 0, page, page, page),
        (1, 5, page, address(CODE), code_size, code_size, page),
        (1, 6, page + code_size, address(DATA), 0, DATA_SIZE, page),
        (4, 4, notes_at, notes_at, notes_size, notes_size, 4),
    ] {
        file.extend([kind, flags].map(u32::to_le_bytes).concat());
        file.extend([offset, address, address, file_size, memory_size, align].map(u64::to_le_bytes).concat());
    }
    file.resize(NOTES, 0);
    file.extend(notes);
    file.resize(PAGE, 0);
    file.extend(code);
    file
}

fn add_note(notes: &mut Vec<u8>, kind: u32, description: &[&[u8]]) {
    let description = description.concat();
    notes.extend([4, description.len() as u32, kind].map(u32::to_le_bytes).concat());
    notes.extend(b"SFI\0");
    notes.extend(description);
    notes.resize(notes.len().next_multiple_of(4), 0);
}
