include!(concat!(env!("OUT_DIR"), "/z.rs"));

fn main() -> sfi_tainted::Result<()> {
    let mut library = z::embedded::open()?;
    let sandbox = &mut library.enter();
    for text in std::env::args().skip(1) {
        let sum = z::crc32_z(sandbox, 0, text.as_bytes(), text.len() as u64)?;
        println!("{:08x}", sum.in_range(0..=u64::from(u32::MAX))?);
    }
    Ok(())
}
