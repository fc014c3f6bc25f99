//! What the plugin prints.

use std::net::Ipv4Addr;

use serde_json::{Map, Value, json};

use crate::error::Error;
use crate::input::{Config, NEWEST_VERSION, Target, VERSIONS};
use crate::netlink::Link;
use crate::wiring::{GATEWAY, Veth};

pub fn versions() -> Value {
    json!({ "cniVersion": NEWEST_VERSION, "supportedVersions": VERSIONS })
}

pub fn error(version: &str, error: &Error) -> Value {
    json!({ "cniVersion": version, "code": error.code as u32, "msg": error.problem.cause, "details": error.problem.fix })
}

/// The result of an ADD, added to that of the plugins before this one.
pub fn added(config: &Config, target: &Target, veth: &Veth, address: Ipv4Addr) -> Value {
    let mut result = config.previous.clone().unwrap_or_default();
    let interface = |link: &Link| {
        let mac: Vec<_> = link.mac.iter().map(|byte| format!("{byte:02x}")).collect();
        let mut interface = json!({ "name": link.name, "mac": mac.join(":") });
        if config.version == NEWEST_VERSION {
            interface["mtu"] = config.mtu().ok().into();
        }
        interface
    };
    let mut pod_end = interface(&veth.pod);
    pod_end["sandbox"] = target.netns.as_str().into();
    append(&mut result, "interfaces", interface(&veth.host));
    let index = append(&mut result, "interfaces", pod_end);

    let mut ip = json!({ "address": format!("{address}/32"), "gateway": GATEWAY, "interface": index });
    if config.version == "0.4.0" {
        ip["version"] = "4".into();
    }
    append(&mut result, "ips", ip);
    append(&mut result, "routes", json!({ "dst": "0.0.0.0/0", "gw": GATEWAY }));
    result.insert("cniVersion".into(), config.version.into());
    result.into()
}

/// Returns the item's index.
fn append(result: &mut Map<String, Value>, key: &str, item: Value) -> usize {
    let mut list = result.get(key).and_then(Value::as_array).cloned().unwrap_or_default();
    list.push(item);
    let index = list.len() - 1;
    result.insert(key.into(), list.into());
    index
}

/// The /32 addresses of an earlier result.
pub fn addresses_in(result: &Map<String, Value>) -> Vec<Ipv4Addr> {
    let ips = result.get("ips").and_then(Value::as_array).into_iter().flatten();
    ips.filter_map(|ip| ip.get("address")?.as_str()?.strip_suffix("/32")?.parse().ok()).collect()
}
