//! Addresses and names in forms that bpftool prints legibly.

use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// An IPv4 or IPv6 address. IPv4 is stored as `::ffff:a.b.c.d`.
///
/// The fields are byte arrays because bpftool prints those as `[10,0,16,5]`, and an integer as 84934666.
#[repr(C, align(4))]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Address {
    /// The first 12 bytes.
    pub ipv6_head: [u8; 12],
    /// The last 4 bytes, which for IPv4 are the whole address.
    pub ipv4: [u8; 4],
}

/// The VPC's IPv6 gateway, which is the same on every ENI.
pub const IPV6_GATEWAY: Ipv6Addr = Ipv6Addr::new(0xfe80, 0xec2, 0, 0, 0, 0, 0, 1);

impl Address {
    pub const NONE: Self = Self { ipv6_head: [0; 12], ipv4: [0; 4] };

    #[inline(always)]
    pub const fn v4(ipv4: [u8; 4]) -> Self {
        Self { ipv6_head: [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff], ipv4 }
    }

    #[inline(always)]
    pub const fn v6(octets: [u8; 16]) -> Self {
        // SAFETY: both types are 16 bytes without padding, and any bytes are valid in either.
        unsafe { core::mem::transmute(octets) }
    }

    /// Returns the first address of the /80 that contains this address. That is the key under which the map `addresses`
    /// lists an ENI's IPv6 prefix.
    #[inline(always)]
    pub fn prefix(mut self) -> Self {
        self.ipv6_head[10] = 0;
        self.ipv6_head[11] = 0;
        self.ipv4 = [0; 4];
        self
    }

    #[inline(always)]
    pub fn is_ipv4(&self) -> bool {
        self.is(&Self::v4(self.ipv4))
    }

    /// Whether this is an IPv6 address that no router forwards: link-local, multicast or unspecified.
    #[inline(always)]
    pub fn stays_on_link(&self) -> bool {
        self.ipv6_head[0] == 0xff
            || (self.ipv6_head[0] == 0xfe && self.ipv6_head[1] & 0xc0 == 0x80)
            || self.is(&Self::NONE)
    }

    /// Tests for equality a word at a time. For BPF, `==` on byte arrays compiles to a loop.
    #[inline(always)]
    pub fn is(&self, other: &Self) -> bool {
        let [a, b, c, d] = self.words();
        let [w, x, y, z] = other.words();
        (a ^ w) | (b ^ x) | (c ^ y) | (d ^ z) == 0
    }

    #[inline(always)]
    pub fn is_in(&self, network: &Self, mask: &Self) -> bool {
        let [address, network, mask] = [self.words(), network.words(), mask.words()];
        (0..4).fold(0, |difference, word| difference | (address[word] ^ network[word]) & mask[word]) == 0
    }

    #[inline(always)]
    pub fn from_words(words: [u32; 4]) -> Self {
        // SAFETY: both types are 16 bytes without padding, and any bytes are valid in either.
        unsafe { core::mem::transmute(words) }
    }

    #[inline(always)]
    pub fn words(&self) -> [u32; 4] {
        // SAFETY: both types are 16 bytes without padding, and any bytes are valid in either.
        unsafe { core::mem::transmute(*self) }
    }
}

impl From<Ipv4Addr> for Address {
    fn from(address: Ipv4Addr) -> Self {
        Self::v4(address.octets())
    }
}

impl From<Ipv6Addr> for Address {
    fn from(address: Ipv6Addr) -> Self {
        Self::v6(address.octets())
    }
}

impl From<IpAddr> for Address {
    fn from(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(address) => address.into(),
            IpAddr::V6(address) => address.into(),
        }
    }
}

/// An address in the size that it has in a packet: `[u8; 4]` for IPv4, and [`Address`] for IPv6.
pub trait Family: Copy {
    const IS_IPV6: bool;
    const UNSPECIFIED: Self;

    /// Converts to the 16-byte form that maps use for both families.
    fn to_address(self) -> Address;

    /// Converts from the 16-byte form. `address` must be of this family.
    fn from_address(address: &Address) -> Self;

    fn is_same(&self, other: &Self) -> bool;

    /// The ones' complement sum of the address's 32-bit words, for checksums. It also serves as a cheap hash.
    fn sum(&self) -> u32;

    /// Whether this is an egress-only address. A single-stack pod gets one in the family that it lacks. The pod can
    /// open connections from it, which are translated to the node's address, but cannot be reached at it.
    fn is_egress_only(&self) -> bool;
}

impl Family for [u8; 4] {
    const IS_IPV6: bool = false;
    const UNSPECIFIED: Self = [0; 4];

    #[inline(always)]
    fn to_address(self) -> Address {
        Address::v4(self)
    }

    #[inline(always)]
    fn from_address(address: &Address) -> Self {
        address.ipv4
    }

    #[inline(always)]
    fn is_same(&self, other: &Self) -> bool {
        self.sum() == other.sum()
    }

    #[inline(always)]
    fn sum(&self) -> u32 {
        u32::from_ne_bytes(*self)
    }

    /// The egress-only range is 169.254.176.0/20.
    #[inline(always)]
    fn is_egress_only(&self) -> bool {
        self.sum() & u32::from_ne_bytes([255, 255, 240, 0]) == u32::from_ne_bytes([169, 254, 176, 0])
    }
}

impl Family for Address {
    const IS_IPV6: bool = true;
    const UNSPECIFIED: Self = Self::NONE;

    #[inline(always)]
    fn to_address(self) -> Address {
        self
    }

    #[inline(always)]
    fn from_address(address: &Address) -> Self {
        *address
    }

    #[inline(always)]
    fn is_same(&self, other: &Self) -> bool {
        self.is(other)
    }

    #[inline(always)]
    fn sum(&self) -> u32 {
        let [a, b, c, d] = self.words();
        let fold_carry = |sum: u64| (sum >> 32) + (sum & 0xffff_ffff);
        fold_carry(fold_carry(u64::from(a) + u64::from(b) + u64::from(c) + u64::from(d))) as u32
    }

    /// The egress-only range is fd00::ac:0:0/96.
    #[inline(always)]
    fn is_egress_only(&self) -> bool {
        let [a, b, c, _] = self.words();
        (a ^ u32::from_ne_bytes([0xfd, 0, 0, 0])) | b | (c ^ u32::from_ne_bytes([0, 0, 0, 0xac])) == 0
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

/// Converts as much of `name` as fits. Each byte that is not printable ASCII becomes `?`.
pub fn text<const N: usize>(name: &str) -> Text<N> {
    let mut text = [0; N];
    for (slot, byte) in text.iter_mut().take(N - 1).zip(name.bytes()) {
        *slot = if byte.is_ascii_graphic() || byte == b' ' { byte } else { b'?' } as i8;
    }
    text
}

/// Returns the characters of a [`Text`], up to its NUL.
pub fn characters(text: &[i8]) -> impl Iterator<Item = char> {
    text.iter().take_while(|byte| **byte != 0).map(|byte| char::from(*byte as u8))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ipv4_address_converts_to_the_mapped_form_and_back() {
        let address = Ipv4Addr::new(10, 0, 16, 5);
        assert_eq!(IpAddr::from(Address::from(address)), address);
        assert!(Address::from(address).is(&Address::v4([10, 0, 16, 5])));
        assert!(!Address::from(address).is(&Address::v4([10, 0, 16, 6])));
    }

    #[test]
    fn only_the_two_reserved_ranges_are_egress_only() {
        let v4 = |text: &str| text.parse::<Ipv4Addr>().unwrap().octets().is_egress_only();
        assert_eq!(
            ["169.254.175.255", "169.254.176.0", "169.254.191.255", "169.254.192.0"].map(v4),
            [false, true, true, false]
        );
        let v6 = |text: &str| Address::from(text.parse::<Ipv6Addr>().unwrap()).is_egress_only();
        assert_eq!(["fd00::ac:a00:1005", "fd00::ac:2", "fd00:1::ac:a00:1005"].map(v6), [true, false, false]);
    }

    #[test]
    fn text_is_printable_and_always_terminated() {
        assert_eq!(text::<4>("a\x1bcdef"), [97, 63, 99, 0]);
        assert!(characters(&text::<8>("eth0")).eq("eth0".chars()));
    }
}
