//! Random bytes from the kernel.

pub fn bytes<const N: usize>() -> rustix::io::Result<[u8; N]> {
    const { assert!(N <= 256, "the kernel may give only part of a longer request") };
    let mut bytes = [0; N];
    rustix::rand::getrandom(&mut bytes[..], rustix::rand::GetRandomFlags::empty())?;
    Ok(bytes)
}
