//! Loads an eBPF object and converts the pinned maps to its map layout, as another release's agent would at its start,
//! and exits. The tests of upgrades run this program on a lab's node, as `other_release OBJECT LAYOUT`.

use std::error::Error;

use eniac_common::Timeouts;
use eniac_datapath::{Object, Options};

fn main() -> Result<(), Box<dyn Error>> {
    let [_, object, layout] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("this takes an object and the number of its layout".into());
    };
    let options = Options {
        attach: eniac_datapath::best_attach_mode(),
        nat_entries: 1,
        host_nat_entries: 1,
        nat_timeouts: Timeouts { tcp: 0, udp: 0 },
        log_drops: false,
        direct_path: true,
        ipv6: false,
    };
    let object = Object { elf: &std::fs::read(object)?, layout: layout.parse()? };
    Ok(eniac_datapath::load_or_upgrade(object, options).map_err(|error| error.to_string())?)
}
