//! Reads Services and EndpointSlices.

use std::net::IpAddr;

use eniac_model::cluster::Values;
use eniac_model::service::{EndpointSlice, Port, Service, SliceEndpoint};
use serde_json::Value;

use crate::policy::fields::{port, protocol, word};
use crate::scalars::{flag, items, scalar};

/// The name of every field that is read, other than those that other kinds have too.
pub const FIELDS: &[&str] = &[
    "addressType",
    "clusterIP",
    "clusterIPs",
    "conditions",
    "endpoints",
    "externalIPs",
    "externalTrafficPolicy",
    "forNodes",
    "forZones",
    "hints",
    "internalTrafficPolicy",
    "ipMode",
    "loadBalancer",
    "loadBalancerSourceRanges",
    "nodePort",
    "ready",
    "serving",
    "sessionAffinity",
    "terminating",
];

/// kube-proxy ignores a Service that has this label, which names another program that implements it.
const OTHER_PROXY_LABEL: &str = "service.kubernetes.io/service-proxy-name";
pub const HEADLESS_LABEL: &str = "service.kubernetes.io/headless";
const SERVICE_LABEL: &str = "kubernetes.io/service-name";

/// Returns `None` for a Service without a ClusterIP.
pub fn read_service(name: &str, object: &Value, labels: &Values) -> Result<Option<Service>, String> {
    let spec = &object["spec"];
    let listed = items(&spec[if items(&spec["clusterIPs"]).is_empty() { "clusterIP" } else { "clusterIPs" }]);
    let is_none = |value: &&Value| {
        value.as_str().is_some_and(|text| text.trim().is_empty() || text.trim().eq_ignore_ascii_case("None"))
    };
    let cluster_ips: Vec<_> =
        listed.iter().filter(|value| !is_none(value)).map(address).collect::<Result<_, _>>()?;
    if cluster_ips.is_empty() {
        return Ok(None);
    }
    let choice = |field: &str, choices: &[(&str, bool)]| {
        if spec[field].is_null() { Ok(false) } else { word(field, &spec[field], choices) }
    };
    let is_local = choice("internalTrafficPolicy", &[("Cluster", false), ("Local", true)]);
    let has_affinity = choice("sessionAffinity", &[("None", false), ("ClientIP", true)]);
    // Only `explain` uses the external addresses, so one that cannot be read must not cost the Service the direct path.
    let balancers = items(&object["status"]["loadBalancer"]["ingress"]).iter();
    let balancers = balancers.filter(|ingress| ingress["ipMode"] != "Proxy").map(|ingress| &ingress["ip"]);
    let external_ips = items(&spec["externalIPs"]).iter().chain(balancers).flat_map(address).collect();
    Ok(Some(Service {
        external_ips,
        name: name.into(),
        cluster_ips,
        ports: ports(&spec["ports"])?,
        is_local: is_local?,
        is_externally_local: choice("externalTrafficPolicy", &[("Cluster", false), ("Local", true)])?,
        has_source_ranges: !items(&spec["loadBalancerSourceRanges"]).is_empty(),
        has_session_affinity: has_affinity?,
        has_other_proxy: labels.contains_key(OTHER_PROXY_LABEL),
    }))
}

/// Returns `None` for a slice that kube-proxy does not use.
pub fn read_slice(
    namespace: &str,
    name: &str,
    object: &Value,
    labels: &Values,
) -> Result<Option<EndpointSlice>, String> {
    let has_names =
        object["addressType"].as_str().is_some_and(|kind| kind.trim().eq_ignore_ascii_case("FQDN"));
    let is_ignored =
        has_names || [HEADLESS_LABEL, OTHER_PROXY_LABEL].iter().any(|label| labels.contains_key(*label));
    let Some(service) = labels.get(SERVICE_LABEL).filter(|_| !is_ignored) else { return Ok(None) };
    Ok(Some(EndpointSlice {
        name: format!("{namespace}/{name}"),
        service: format!("{namespace}/{}", service.trim()),
        ports: ports(&object["ports"])?,
        endpoints: items(&object["endpoints"]).iter().map(endpoint).collect::<Result<_, _>>()?,
    }))
}

/// An EndpointSlice's port may have no number, and kube-proxy skips such a port.
fn ports(list: &Value) -> Result<Vec<Port>, String> {
    let read = |entry: &Value| {
        let name = scalar(&entry["name"]).unwrap_or_default().trim().to_lowercase();
        Ok(Port {
            name,
            protocol: protocol(&entry["protocol"])?,
            number: port(&entry["port"])?,
            node_port: port(&entry["nodePort"]).ok(),
        })
    };
    items(list).iter().filter(|entry| !entry["port"].is_null()).map(read).collect()
}

fn endpoint(entry: &Value) -> Result<SliceEndpoint, String> {
    let condition = |name: &str, default: bool| match &entry["conditions"][name] {
        Value::Null => Ok(default),
        value => {
            flag(value).ok_or_else(|| format!("an endpoint's condition {name} is neither true nor false"))
        }
    };
    let name = |value: &Value| scalar(value).unwrap_or_default().trim().into();
    let hints = |kind: &str| items(&entry["hints"][kind]).iter().map(|hint| name(&hint["name"])).collect();
    Ok(SliceEndpoint {
        // Only the first address has a meaning.
        address: address(items(&entry["addresses"]).first().ok_or("an endpoint has no addresses")?)?,
        is_ready: condition("ready", true)?,
        is_serving: condition("serving", true)?,
        is_terminating: condition("terminating", false)?,
        node: name(&entry["nodeName"]),
        for_zones: hints("forZones"),
        for_nodes: hints("forNodes"),
    })
}

fn address(value: &Value) -> Result<IpAddr, String> {
    let address = value.as_str().and_then(|text| text.trim().parse().ok());
    address.ok_or_else(|| format!("{value} is not an IP address, such as 10.0.0.5"))
}

#[cfg(test)]
mod tests {
    use eniac_model::cluster::Object;

    use crate::manifest;

    const CLEAN: &str = "\
kind: Service
metadata: {name: dns, namespace: kube-system}
spec:
  clusterIP: 172.20.0.10
  internalTrafficPolicy: Local
  ports: [{name: dns, protocol: UDP, port: 53}]
---
kind: EndpointSlice
metadata: {name: dns-1, namespace: kube-system, labels: {kubernetes.io/service-name: dns}}
ports: [{name: dns, protocol: UDP, port: 5353}, {name: unnumbered}]
endpoints:
- addresses: [10.0.0.5]
  nodeName: node1
  hints: {forZones: [{name: zone-a}]}
- addresses: [10.0.0.6]
  conditions: {ready: false, terminating: true}
";

    fn read(from: &str, to: &str) -> Result<Vec<Object>, String> {
        assert!(CLEAN.contains(from), "{from}");
        manifest::read(CLEAN.replace(from, to).as_bytes())
    }

    #[test]
    fn a_missing_condition_has_kubernetes_default_and_spellings_do_not_matter() {
        let clean = manifest::read(CLEAN.as_bytes()).unwrap();
        let [Object::Service(service), Object::EndpointSlice(slice)] = &clean[..] else {
            panic!("{clean:?}")
        };
        assert!(service.is_local && !service.has_session_affinity);
        assert_eq!((slice.service.as_str(), slice.ports.len()), (service.name.as_str(), 1));
        let conditions = slice.endpoints.iter().map(|it| (it.is_ready, it.is_serving, it.is_terminating));
        assert_eq!(conditions.collect::<Vec<_>>(), [(true, true, false), (false, true, true)]);
        assert_eq!(&*slice.endpoints[0].for_zones[0], "zone-a");
        for (from, to) in [
            ("clusterIP: 172.20.0.10", "ClusterIPs: [' 172.20.0.10']"),
            ("Local", "local"),
            ("ready: false", "Ready: 'no'"),
            ("port: 53}", "port: '53'}"),
            ("[10.0.0.5]", "10.0.0.5"),
        ] {
            assert_eq!(read(from, to).as_ref(), Ok(&clean), "{to}");
        }
    }

    #[test]
    fn what_eniac_does_not_serve_is_left_out_or_left_to_kube_proxy() {
        for (from, to) in [
            ("172.20.0.10", "None"),
            ("  clusterIP: 172.20.0.10\n", ""),
            ("service-name: dns", "service-name: dns, service.kubernetes.io/headless: ''"),
            ("endpoints:", "addressType: FQDN\nendpoints:"),
        ] {
            assert_eq!(read(from, to).unwrap().len(), 1, "{to}");
        }
        let objects = read("internalTrafficPolicy: Local", "sessionAffinity: ClientIP").unwrap();
        assert!(matches!(&objects[0], Object::Service(service) if service.has_session_affinity));
    }

    #[test]
    fn node_ports_and_external_addresses_are_read() {
        let external = "port: 53, nodePort: 30053}]\n  externalIPs: [192.0.2.1]\n\
            status: {loadBalancer: {ingress: [{hostname: lb.example}, {ip: 192.0.2.2}, {ip: 192.0.2.3, ipMode: Proxy}]}}";
        let objects = read("port: 53}]", external).unwrap();
        let Object::Service(service) = &objects[0] else { panic!("{objects:?}") };
        assert_eq!(format!("{:?}", service.external_ips), "[192.0.2.1, 192.0.2.2]");
        assert_eq!(service.ports[0].node_port, Some(30053));
    }

    #[test]
    fn a_value_that_cannot_be_read_is_named() {
        for (from, to, expected) in [
            ("172.20.0.10", "172.20.0", "is not an IP address"),
            ("Local", "Node", "must be one of Cluster, Local"),
            ("ready: false", "ready: maybe", "ready is neither true nor false"),
            ("port: 53}", "port: 0}", "not a port"),
        ] {
            let fault = read(from, to).unwrap_err();
            assert!(fault.contains(expected), "{to}: {fault}");
        }
    }
}
