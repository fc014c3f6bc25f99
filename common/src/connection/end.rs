//! The two ends of a connection.

/// One end of a connection. The local end is the owner's.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Local = 0,
    Remote = 1,
}

impl End {
    #[inline(always)]
    pub fn other(self) -> Self {
        if self == Self::Local { Self::Remote } else { Self::Local }
    }
}
