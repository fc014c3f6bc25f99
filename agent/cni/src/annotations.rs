//! What a pod's annotations ask of eniac. The plugin reads them at ADD, and the agent in the Pod object.

use std::collections::BTreeMap;

const FLOW_CACHE: &str = "eniac.io/flow-cache";
/// The runtime has the bandwidth plugin act on these, and that needs the veth's qdiscs for itself.
const BANDWIDTH_LIMITS: [&str; 2] = ["kubernetes.io/ingress-bandwidth", "kubernetes.io/egress-bandwidth"];

/// Whoever writes the annotation with a value that is not plainly a yes more likely means no.
pub fn opt_out_of_cache(annotations: &BTreeMap<String, String>) -> bool {
    let is_yes =
        |value: &str| ["", "1", "t", "true"].iter().any(|yes| yes.eq_ignore_ascii_case(value.trim()));
    annotations.get(FLOW_CACHE).is_some_and(|value| !is_yes(value))
        || BANDWIDTH_LIMITS.iter().any(|key| annotations.contains_key(*key))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_plain_yes_keeps_the_cache() {
        let opts_out = |key: &str, value: &str| opt_out_of_cache(&[(key.into(), value.into())].into());
        assert!(
            ["false", "False", "0", "off", "no", "flase"].iter().all(|value| opts_out(FLOW_CACHE, value))
        );
        assert!(!["true", " True\n", "1", ""].iter().any(|value| opts_out(FLOW_CACHE, value)));
        assert!(opts_out("kubernetes.io/egress-bandwidth", "10M") && !opts_out("team", "false"));
    }
}
