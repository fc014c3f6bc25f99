//! What the agent's settings take from `eniac-cloud` and `eniac-kernel`, which take long to compile.

use eniac_common::{PortRange, Timeouts};

#[derive(Clone, Copy, Debug)]
pub enum EnaExpress {
    Off,
    Tcp,
    TcpAndUdp,
}

#[derive(Clone, Copy, Debug)]
pub enum AttachMode {
    Tcx,
    Clsact,
}

impl AttachMode {
    pub fn best() -> Self {
        Self::Tcx
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Tcx => "tcx",
            Self::Clsact => "clsact",
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Snat {
    pub enabled: bool,
    pub keep_port: bool,
    pub ports: PortRange,
    pub node_ports: PortRange,
    pub timeouts: Timeouts,
}

pub fn cpu_count() -> u32 {
    2
}
