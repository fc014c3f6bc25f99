//! Removes the tc filters that AWS's network policy agent has left on pods' veths.

use eniac_linux::tc::{Direction, FilterPlace, Tc, TcHandle};
use eniac_linux::{Context, Error};
use nix::net::if_::if_nametoindex;

use crate::policy_agent::PolicyAgent;

/// The priority and the handle that the policy agent gives its filters (pkg/tc in aws/aws-ebpf-sdk-go).
const PRIORITY: u16 = 1;
const HANDLE: TcHandle = TcHandle { major: 0, minor: 1 };

/// Returns how many filters were removed. Nothing is removed on a node where the policy agent has never enforced
/// policy.
pub fn remove_policy_filters(veths: &[String]) -> Result<usize, Error> {
    if !PolicyAgent::has_enforced() {
        return Ok(0);
    }
    let tc = Tc::connect().context("list the filters of AWS's network policy agent")?;
    let mut removed = 0;
    for veth in veths {
        let Ok(index) = if_nametoindex(veth.as_str()) else { continue };
        for direction in [Direction::Ingress, Direction::Egress] {
            let filters = tc.filters(index, direction).context(format!("list the filters of {veth}"))?;
            if filters
                .iter()
                .any(|filter| filter.priority == PRIORITY && filter.handle == HANDLE && filter.kind == b"bpf")
            {
                let place = FilterPlace { index, direction, priority: PRIORITY, handle: HANDLE };
                tc.remove_filter(place)
                    .context(format!("remove the filter of AWS's network policy agent from {veth}"))?;
                removed += 1;
            }
        }
    }
    Ok(removed)
}
