//! Putting back one thing, without a look at every link.

use std::net::IpAddr;

use super::Kernel;
use crate::attach::Target;
use crate::{Changes, Error, Part, sysctl};

impl Kernel {
    pub(super) fn restore_pins(&mut self) -> Result<(), Error> {
        let mut was_missing = self.held_pins.restore()?;
        if self.in_order.current && !self.pins.are_current() {
            self.pins.make_current()?;
            was_missing = true;
        }
        self.repairs.add_repairs(Changes::of(Part::Pin, was_missing), "the pins");
        Ok(())
    }

    pub(super) fn count_caches_repairs(&mut self) {
        for veth in self.cache.take_restored() {
            self.repairs.add_repairs(Changes::of(Part::Filter, true), &veth);
        }
    }

    /// Puts back one kind of thing on a pod's veth, which is to carry `addresses`.
    pub async fn mend_pod(&mut self, name: &str, part: Part, addresses: &[IpAddr]) -> Result<(), Error> {
        let Some(link) = self.netlink.link_named(name).await? else { return Ok(()) };
        let mut changes = Changes::default();
        if part == Part::Pin {
            self.restore_pins()?;
            self.cache.distrust(link.index)?;
        }
        match part {
            Part::Sysctl => changes.note(part, sysctl::mend_veth(name)?),
            Part::Filter | Part::Pin if self.branches.has_fenced(link.index) => {
                changes.note(Part::Filter, self.branches.fence(Target { index: link.index, name }, true)?)
            }
            Part::Link | Part::Route => {
                changes.note(Part::Link, self.netlink.bring_up(&link, link.mtu).await?);
                for address in addresses {
                    changes.note(Part::Route, self.netlink.ensure_host_route(*address, link.index).await?);
                }
            }
            Part::Filter | Part::Pin | Part::Address | Part::Rule => {}
        }
        self.repairs.add_repairs(changes, name);
        self.count_caches_repairs();
        Ok(())
    }

    pub fn is_enis_link(&self, index: u32) -> bool {
        self.links.values().any(|link| link.index == index)
    }

    /// Since this agent started.
    pub fn repairs(&self) -> &Changes {
        &self.repairs
    }
}
