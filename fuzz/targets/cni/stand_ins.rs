//! What the plugin's `output` takes from its modules that talk to the kernel.

use std::net::IpAddr;

use crate::input::Target;

pub struct Link {
    pub name: String,
    pub mac: Vec<u8>,
}

pub struct Veth {
    pub host: Link,
    pub pod: Link,
}

impl Veth {
    pub fn of(target: &Target) -> Self {
        let link = |name: &str| Link { name: name.into(), mac: vec![2; 6] };
        Self { host: link(&target.veth), pod: link(&target.claim.interface) }
    }
}

pub fn gateway(_: &Target, of: IpAddr) -> IpAddr {
    of
}

pub fn full_length(address: IpAddr) -> u8 {
    if address.is_ipv4() { 32 } else { 128 }
}
