//! Finds the fields of the running kernel's structs that the programs read.

use std::borrow::Cow;
use std::sync::LazyLock;

use aya::programs::ProgramType;
use aya::sys::{BpfHelper, is_helper_supported};
use eniac_common::{CAST_TO_SKB_PLACEHOLDER, ChecksumStateField, XfrmLayout, XfrmPolicy};
use eniac_linux::bpf::btf::Btf;

const KERNEL_BTF: &str = "/sys/kernel/btf/vmlinux";
// The first two bytes of an instruction that calls a helper, and of one that calls a kernel function.
const CALL_HELPER: [u8; 2] = [0x85, 0];
const CALL_KERNEL_FUNCTION: [u8; 2] = [0x85, 0x20];

#[derive(Default)]
pub struct KernelLayout {
    /// Where the kernel keeps its IPsec policies, if `is_known`.
    pub xfrm: XfrmLayout,
    pub checksum_state: ChecksumStateField,
    /// The BTF id of `bpf_cast_to_kern_ctx()`, which Linux has from 6.2 on.
    cast_to_skb: Option<u32>,
}

/// This is empty on a kernel without BTF, or one whose lockdown forbids programs to read its memory: see
/// `bpf_base_func_proto()` in kernel/bpf/helpers.c.
pub static KERNEL_LAYOUT: LazyLock<KernelLayout> = LazyLock::new(|| KernelLayout::read().unwrap_or_default());

impl KernelLayout {
    fn read() -> Option<Self> {
        let may_read =
            is_helper_supported(ProgramType::SchedClassifier, BpfHelper::BPF_FUNC_probe_read_kernel);
        let data = may_read.ok()?.then(|| std::fs::read(KERNEL_BTF))?.ok()?;
        let btf = Btf::parse(&data)?;
        let cast_to_skb = btf.function_id("bpf_cast_to_kern_ctx");
        let checksum_state = cast_to_skb.and_then(|_| checksum_state_field(&btf)).unwrap_or_default();
        Some(Self { xfrm: xfrm_layout(&btf).unwrap_or_default(), checksum_state, cast_to_skb })
    }

    /// Returns the object file with its call of the kernel function filled in, which aya cannot do.
    pub fn link<'a>(&self, elf: &'a [u8]) -> Cow<'a, [u8]> {
        let Some(id) = self.cast_to_skb else { return elf.into() };
        let call = |kind: [u8; 2], target: u32| [&kind[..], &[0, 0], &target.to_le_bytes()].concat();
        let placeholder = call(CALL_HELPER, CAST_TO_SKB_PLACEHOLDER);
        let mut linked = elf.to_vec();
        for instruction in linked.chunks_mut(placeholder.len()).filter(|bytes| **bytes == placeholder) {
            instruction.copy_from_slice(&call(CALL_KERNEL_FUNCTION, id));
        }
        linked.into()
    }
}

fn checksum_state_field(btf: &Btf<'_>) -> Option<ChecksumStateField> {
    let bits = btf.bits("sk_buff", "ip_summed").filter(|bits| bits.len() == 2 && bits.start % 8 < 7)?;
    Some(ChecksumStateField {
        byte_offset: (bits.start / 8).try_into().ok()?,
        mask: 0b11 << (bits.start % 8),
    })
}

fn xfrm_layout(btf: &Btf<'_>) -> Option<XfrmLayout> {
    let of_policy = |path| btf.offset("xfrm_policy", path);
    Some(XfrmLayout {
        is_known: 1,
        device: btf.offset("sk_buff", "dev")?,
        namespace: btf.offset("net_device", "nd_net.net")?,
        list: btf.offset("net", "xfrm.policy_all.next")?,
        outbound_count: btf.offset("net", "xfrm.policy_count")?
            + XfrmPolicy::OUTBOUND * size_of::<u32>() as u32,
        list_node: of_policy("walk.all")?,
        is_dead: of_policy("walk.dead")?,
        index: of_policy("index")?,
        added_at: of_policy("curlft.add_time")?,
        selector: of_policy("selector")?,
        mark: of_policy("mark")?,
        priority: of_policy("priority")?,
        interface_id: of_policy("if_id")?,
        kind: of_policy("type")?,
        action: of_policy("action")?,
        templates: of_policy("xfrm_nr")?,
    })
}
