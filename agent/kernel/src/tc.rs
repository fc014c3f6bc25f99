//! Qdiscs and filters. Their options are left unparsed, since that would fail on kinds that are not known.

use std::io;

use nix::libc;
use rtnetlink::packet_core::{DefaultNla, NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_REPLACE, NlasIterator};
use rtnetlink::sys::protocols::NETLINK_ROUTE;

use crate::raw_netlink::{RawNetlink, Request, encode, nested, text};

const TCA_KIND: u16 = 1;
const TCA_OPTIONS: u16 = 2;
pub(crate) const ROOT: u32 = 0xffff_ffff;
const CLSACT: u32 = 0xffff_fff1;
pub(crate) const INGRESS_FILTERS: u32 = 0xffff_fff2;
pub(crate) const EGRESS_FILTERS: u32 = 0xffff_fff3;

/// A qdisc or a filter.
pub(crate) struct Object {
    pub index: u32,
    pub handle: u32,
    pub parent: u32,
    pub priority: u16,
    pub kind: Vec<u8>,
}

impl Object {
    const HEADER_LEN: usize = 20;

    /// Such a qdisc takes the place of a clsact one.
    pub fn is_ingress_qdisc_of(&self, index: u32) -> bool {
        self.index == index && self.kind == b"ingress"
    }

    fn parse(body: &[u8]) -> Option<Self> {
        let word = |at: usize| Some(u32::from_ne_bytes(*body.get(at..)?.first_chunk()?));
        let mut attributes = NlasIterator::new(body.get(Self::HEADER_LEN..)?).map_while(Result::ok);
        let kind = attributes.find(|attribute| attribute.kind() == TCA_KIND);
        let kind = kind.and_then(|kind| Some(kind.value().strip_suffix(&[0])?.to_vec())).unwrap_or_default();
        Some(Self {
            index: word(4)?,
            handle: word(8)?,
            parent: word(12)?,
            priority: (word(16)? >> 16) as u16,
            kind,
        })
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

    /// `handle` 0 leaves the choice to the kernel. Every option is a number.
    pub fn replace_qdisc(
        &self,
        index: u32,
        parent: u32,
        handle: u32,
        kind: &str,
        options: &[(u16, u32)],
    ) -> io::Result<()> {
        let options: Vec<_> =
            options.iter().map(|(kind, value)| DefaultNla::new(*kind, value.to_ne_bytes().into())).collect();
        let header = [0, index, handle, parent, 0].map(u32::to_ne_bytes).concat();
        let body = [header, encode(&[text(TCA_KIND, kind), nested(TCA_OPTIONS, &options)])].concat();
        let flags = NLM_F_ACK | NLM_F_CREATE | NLM_F_REPLACE;
        self.0.exchange(&[Request { kind: libc::RTM_NEWQDISC, flags, body }], |_, _| {})
    }

    pub fn remove_qdisc(&self, index: u32, parent: u32) -> io::Result<()> {
        self.ask(libc::RTM_DELQDISC, NLM_F_ACK, index, parent).map(drop)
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
        tc.remove_qdisc(index, CLSACT)?;
    }
    Ok(())
}
