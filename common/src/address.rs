//! Addresses and names in forms that bpftool prints legibly.

use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// An address of either family. IPv4 is held as `::ffff:a.b.c.d`.
///
/// Byte arrays print as `[10,0,16,5]`, where an integer would print as 84934666.
#[repr(C, align(4))]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Address {
    pub ipv6_head: [u8; 12],
    pub ipv4: [u8; 4],
}

impl Address {
    pub const NONE: Self = Self { ipv6_head: [0; 12], ipv4: [0; 4] };

    #[inline(always)]
    pub const fn v4(ipv4: [u8; 4]) -> Self {
        Self { ipv6_head: [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff], ipv4 }
    }

    /// Compares a word at a time; `==` on byte arrays compiles to a loop for BPF.
    #[inline(always)]
    pub fn is(&self, other: &Self) -> bool {
        let ([a, b, c, d], [w, x, y, z]) = (self.words(), other.words());
        (a ^ w) | (b ^ x) | (c ^ y) | (d ^ z) == 0
    }

    #[inline(always)]
    fn words(&self) -> [u32; 4] {
        // SAFETY: both types are 16 bytes without padding, and any bytes are valid in either.
        unsafe { core::mem::transmute(*self) }
    }
}

impl From<Ipv4Addr> for Address {
    fn from(address: Ipv4Addr) -> Self {
        Self::v4(address.octets())
    }
}

impl From<Address> for IpAddr {
    fn from(address: Address) -> Self {
        let mut octets = [0; 16];
        octets[..12].copy_from_slice(&address.ipv6_head);
        octets[12..].copy_from_slice(&address.ipv4);
        Ipv6Addr::from(octets).to_canonical()
    }
}

/// A NUL-terminated name. The build marks `i8` as a character type in BTF, so bpftool prints a string.
pub type Text<const N: usize> = [i8; N];

/// As much of `name` as fits, with `?` for what is not printable ASCII.
pub fn text<const N: usize>(name: &str) -> Text<N> {
    let mut text = [0; N];
    for (slot, byte) in text.iter_mut().take(N - 1).zip(name.bytes()) {
        *slot = if byte.is_ascii_graphic() { byte } else { b'?' } as i8;
    }
    text
}

/// Reads back what [`text`] has made.
pub fn characters(text: &[i8]) -> impl Iterator<Item = char> {
    text.iter().take_while(|byte| **byte != 0).map(|byte| char::from(*byte as u8))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ipv4_address_survives_the_mapped_form() {
        let address = Ipv4Addr::new(10, 0, 16, 5);
        assert_eq!(IpAddr::from(Address::from(address)), address);
        assert!(Address::from(address).is(&Address::v4([10, 0, 16, 5])));
        assert!(!Address::from(address).is(&Address::v4([10, 0, 16, 6])));
    }

    #[test]
    fn text_is_printable_and_always_terminated() {
        assert_eq!(text::<4>("a\x1bcdef"), [97, 63, 99, 0]);
        assert!(characters(&text::<8>("eth0")).eq("eth0".chars()));
    }
}
