//! aws-node's settings that have no effect, because they configure rules that eniac does not need.

use crate::source::Source;

/// Validates the settings, so that an invalid value is still reported.
pub fn read(source: &mut Source<'_>) {
    for name in ["DISABLE_TCP_EARLY_DEMUX", "AWS_VPC_CNI_NODE_PORT_SUPPORT"] {
        source.flag(name);
    }
    source.parse("AWS_EXTERNAL_SERVICE_CIDRS", |text| match crate::parsers::destinations(text) {
        Ok(destinations) if destinations.prefix_lists.is_empty() => Ok(()),
        _ => Err("CIDRs separated by commas, such as 10.0.0.0/8".to_owned()),
    });
}
