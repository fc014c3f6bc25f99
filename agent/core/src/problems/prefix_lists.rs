//! Why the ranges of a managed prefix list are not in force.

use eniac_model::Problem;
use eniac_model::destinations::{PrefixList, PrefixListError};

use super::failed_call;

pub fn unreadable_prefix_list(list: &PrefixList, error: &PrefixListError) -> Problem {
    let Problem { cause, fix } = match error {
        PrefixListError::NotFound => Problem::new(
            "this region and account have no such list",
            "`aws ec2 describe-managed-prefix-lists` shows the lists. S3's is named com.amazonaws.REGION.s3.",
        ),
        PrefixListError::Ambiguous(ids) => Problem::new(
            format!("several lists have that name: {}", ids.join(", ")),
            "Name the list by its id.",
        ),
        PrefixListError::NotIpv4 => Problem::new("it holds IPv6 ranges", "Name a list of IPv4 ranges."),
        PrefixListError::NoEc2 => Problem::new(
            "ENABLE_IMDS_ONLY_MODE allows no call to EC2",
            "Use CIDRs instead of the prefix list.",
        ),
        PrefixListError::Call(action, error) => failed_call(action, error),
    };
    Problem::new(format!("the prefix list {list} cannot be read: {cause}"), fix)
}

pub fn too_many_ranges(setting: &str, count: usize, max: usize) -> Problem {
    Problem::new(
        format!("{setting} has {count} ranges with its prefix lists, and eniac's table holds {max}"),
        "Name fewer or smaller lists. Until then, the lists' earlier ranges stay in force.",
    )
}
