//! Listing qdiscs and filters. Their options are left unparsed, since that would fail on kinds that are not known.

use std::io;

use nix::libc;
use rtnetlink::packet_core::{NLM_F_ACK, NLM_F_DUMP, NlasIterator};
use rtnetlink::sys::protocols::NETLINK_ROUTE;

use crate::raw_netlink::{RawNetlink, Request};

const TCA_KIND: u16 = 1;
const CLSACT: u32 = 0xffff_fff1;
pub(crate) const INGRESS_FILTERS: u32 = 0xffff_fff2;
pub(crate) const EGRESS_FILTERS: u32 = 0xffff_fff3;

/// A qdisc or a filter.
pub(crate) struct Object {
    pub index: u32,
    pub handle: u32,
    pub priority: u16,
    pub kind: Vec<u8>,
}

impl Object {
    const HEADER_LEN: usize = 20;

    fn parse(body: &[u8]) -> Option<Self> {
        let word = |at: usize| Some(u32::from_ne_bytes(*body.get(at..)?.first_chunk()?));
        let mut attributes = NlasIterator::new(body.get(Self::HEADER_LEN..)?).map_while(Result::ok);
        let kind = attributes.find(|attribute| attribute.kind() == TCA_KIND);
        let kind = kind.and_then(|kind| Some(kind.value().strip_suffix(&[0])?.to_vec())).unwrap_or_default();
        Some(Self { index: word(4)?, handle: word(8)?, priority: (word(16)? >> 16) as u16, kind })
    }
}

pub(crate) struct Tc(RawNetlink);

impl Tc {
    pub fn connect() -> io::Result<Self> {
        RawNetlink::connect(NETLINK_ROUTE).map(Self)
    }

    pub fn qdiscs(&self) -> io::Result<Vec<Object>> {
        self.ask(libc::RTM_GETQDISC, NLM_F_DUMP, 0, 0)
    }

    /// Each priority as a whole is listed too, with no handle.
    pub fn filters(&self, index: u32, parent: u32) -> io::Result<Vec<Object>> {
        self.ask(libc::RTM_GETTFILTER, NLM_F_DUMP, index, parent)
    }

    fn ask(&self, kind: u16, flags: u16, index: u32, parent: u32) -> io::Result<Vec<Object>> {
        let (body, mut objects) = ([0, index, 0, parent, 0].map(u32::to_ne_bytes).concat(), Vec::new());
        self.0.exchange(&[Request { kind, flags, body }], |_, body| objects.extend(Object::parse(body)))?;
        Ok(objects)
    }
}

pub(crate) fn remove_clsact_if_empty(index: u32) -> io::Result<()> {
    let tc = Tc::connect()?;
    if tc.filters(index, INGRESS_FILTERS)?.is_empty() && tc.filters(index, EGRESS_FILTERS)?.is_empty() {
        tc.ask(libc::RTM_DELQDISC, NLM_F_ACK, index, CLSACT)?;
    }
    Ok(())
}
