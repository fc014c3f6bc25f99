//! Picks the endpoint of a new flow to a ClusterIP.

use aya_ebpf::helpers::bpf_get_prandom_u32;
use eniac_common::{Address, Flow, ServiceKey, ServicePage};

use crate::clock;
use crate::maps::{self, KUBE_PROXY_ADDRESSES, SERVICES};

const MIN_BACKOFF_SECONDS: u32 = 2;
const MAX_BACKOFF_SECONDS: u32 = 3600;

#[inline(always)]
pub fn is_kube_proxy_address(address: &Address) -> bool {
    KUBE_PROXY_ADDRESSES.get_ptr(address).is_some()
}

/// Replaces the remote end of `flow` with one of its Service's endpoints, and leaves the Service's key in `key`. Returns
/// false if the flow must go to kube-proxy.
#[inline(never)]
pub fn pick_endpoint(flow: &mut Flow, key: &mut ServiceKey) -> bool {
    key.address = flow.remote;
    key.protocol = flow.protocol;
    key.port = flow.remote_port;
    key.page = 0;
    // SAFETY: the entry's memory is valid until the program returns.
    let Some(mut page) = (unsafe { SERVICES.get(&*key) }) else { return false };
    if !maps::direct_control().is_some_and(|control| control.has_current_services)
        || (page.stack_until != 0 && clock::seconds() < page.stack_until)
    {
        return false;
    }
    // SAFETY: the helper takes no arguments.
    let number = unsafe { bpf_get_prandom_u32() } % page.total.max(1);
    key.page = (number / ServicePage::ENDPOINTS as u32) as u16;
    if key.page != 0 {
        // SAFETY: as above.
        let Some(later) = (unsafe { SERVICES.get(&*key) }) else { return false };
        page = later;
    }
    // The agent replaces the pages one by one, so this page may be shorter than page 0 says.
    let index = number % ServicePage::ENDPOINTS as u32 % page.count.max(1);
    let endpoint = &page.endpoints[core::hint::black_box(index) as usize % ServicePage::ENDPOINTS];
    flow.remote = endpoint.address;
    flow.remote_port = endpoint.port;
    // The kernel reuses the memory of a replaced entry at once, perhaps for another Service.
    core::hint::black_box(page).key_digest == key.digest()
}

/// Leaves a Service's new flows to kube-proxy for a while, because the endpoint that was picked needs the stack path.
/// If only this flow were left to kube-proxy, which picks again, that endpoint would get too few flows.
/// The time doubles with each cause that `is_lasting`.
#[inline(never)]
pub fn back_off(key: &mut ServiceKey, is_lasting: bool) {
    key.page = 0;
    // SAFETY: the entry's memory is valid until the program returns, and both fields are valid whichever write wins.
    if let Some(page) = SERVICES.get_ptr_mut(&*key).map(|page| unsafe { &mut *page }) {
        if is_lasting {
            page.backoff = page.backoff.wrapping_mul(2).clamp(MIN_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS);
        }
        page.stack_until = clock::seconds() + if is_lasting { page.backoff } else { MIN_BACKOFF_SECONDS };
    }
}
