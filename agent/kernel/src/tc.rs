//! Qdiscs and filters. Their options are left unparsed, since that would fail on kinds that are not known.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use nix::libc;
use rtnetlink::packet_core::{
    DefaultNla, NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL, NLM_F_REPLACE, NlasIterator,
};
use rtnetlink::sys::protocols::NETLINK_ROUTE;

use crate::raw_netlink::{RawNetlink, Request, encode, nested, text};

const TCA_KIND: u16 = 1;
const TCA_OPTIONS: u16 = 2;
const TCA_BPF_FD: u16 = 6;
const TCA_BPF_NAME: u16 = 7;
const TCA_BPF_FLAGS: u16 = 8;
const DIRECT_ACTION: u32 = 1;
pub(crate) const ROOT: u32 = 0xffff_ffff;
const CLSACT: u32 = 0xffff_fff1;
const CLSACT_HANDLE: u32 = 0xffff_0000;

#[derive(Clone, Copy)]
pub(crate) enum Side {
    Ingress,
    Egress,
}

impl Side {
    fn parent_of_filters(self) -> u32 {
        match self {
            Self::Ingress => 0xffff_fff2,
            Self::Egress => 0xffff_fff3,
        }
    }
}

/// Where a filter for all protocols is, or is to be.
#[derive(Clone, Copy)]
pub(crate) struct FilterPlace {
    pub index: u32,
    pub side: Side,
    pub priority: u16,
    pub handle: u32,
}

impl FilterPlace {
    fn header(self) -> Vec<u8> {
        let info = u32::from(self.priority) << 16 | u32::from((libc::ETH_P_ALL as u16).to_be());
        header(self.index, self.handle, self.side.parent_of_filters(), info)
    }
}

/// A loaded program, and what `tc filter show` is to call it.
#[derive(Clone, Copy)]
pub(crate) struct Classifier<'a> {
    pub name: &'a str,
    pub program: BorrowedFd<'a>,
}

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
        self.list(libc::RTM_GETQDISC, 0, 0)
    }

    /// Each priority as a whole is listed too, with no handle.
    pub fn filters(&self, index: u32, side: Side) -> io::Result<Vec<Object>> {
        self.list(libc::RTM_GETTFILTER, index, side.parent_of_filters())
    }

    pub fn add_filter(&self, place: FilterPlace, classifier: Classifier<'_>) -> io::Result<()> {
        self.set_filter(place, classifier, NLM_F_CREATE | NLM_F_EXCL)
    }

    /// In one step. It fails where there is nothing to replace.
    pub fn replace_filter(&self, place: FilterPlace, classifier: Classifier<'_>) -> io::Result<()> {
        self.set_filter(place, classifier, 0)
    }

    pub fn remove_filter(&self, place: FilterPlace) -> io::Result<()> {
        self.change(libc::RTM_DELTFILTER, 0, place.header(), &[])
    }

    pub fn add_clsact(&self, index: u32) -> io::Result<()> {
        let header = header(index, CLSACT_HANDLE, CLSACT, 0);
        self.change(libc::RTM_NEWQDISC, NLM_F_CREATE | NLM_F_EXCL, header, &[text(TCA_KIND, "clsact")])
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
        let options: Vec<_> = options.iter().map(|(kind, value)| number(*kind, *value)).collect();
        let attributes = [text(TCA_KIND, kind), nested(TCA_OPTIONS, &options)];
        let header = header(index, handle, parent, 0);
        self.change(libc::RTM_NEWQDISC, NLM_F_CREATE | NLM_F_REPLACE, header, &attributes)
    }

    pub fn remove_qdisc(&self, index: u32, parent: u32) -> io::Result<()> {
        self.change(libc::RTM_DELQDISC, 0, header(index, 0, parent, 0), &[])
    }

    fn set_filter(&self, place: FilterPlace, classifier: Classifier<'_>, flags: u16) -> io::Result<()> {
        let options = [
            number(TCA_BPF_FD, classifier.program.as_raw_fd() as u32),
            text(TCA_BPF_NAME, classifier.name),
            number(TCA_BPF_FLAGS, DIRECT_ACTION),
        ];
        let attributes = [text(TCA_KIND, "bpf"), nested(TCA_OPTIONS, &options)];
        self.change(libc::RTM_NEWTFILTER, flags, place.header(), &attributes)
    }

    fn change(&self, kind: u16, flags: u16, header: Vec<u8>, attributes: &[DefaultNla]) -> io::Result<()> {
        let body = [header, encode(attributes)].concat();
        self.0.exchange(&[Request { kind, flags: NLM_F_ACK | flags, body }], |_, _| {})
    }

    fn list(&self, kind: u16, index: u32, parent: u32) -> io::Result<Vec<Object>> {
        let (body, mut objects) = (header(index, 0, parent, 0), Vec::new());
        self.0.exchange(&[Request { kind, flags: NLM_F_DUMP, body }], |_, body| {
            objects.extend(Object::parse(body))
        })?;
        Ok(objects)
    }
}

/// A `tcmsg`.
fn header(index: u32, handle: u32, parent: u32, info: u32) -> Vec<u8> {
    [0, index, handle, parent, info].map(u32::to_ne_bytes).concat()
}

fn number(kind: u16, value: u32) -> DefaultNla {
    DefaultNla::new(kind, value.to_ne_bytes().into())
}

pub(crate) fn remove_clsact_if_empty(index: u32) -> io::Result<()> {
    let tc = Tc::connect()?;
    if tc.filters(index, Side::Ingress)?.is_empty() && tc.filters(index, Side::Egress)?.is_empty() {
        tc.remove_qdisc(index, CLSACT)?;
    }
    Ok(())
}
