//! Reads a destination that names a Service.

#[derive(Debug, PartialEq, Eq)]
pub struct ServiceName {
    /// `namespace/name`.
    pub name: String,
    /// The port's number or name.
    pub port: Option<String>,
}

impl ServiceName {
    /// Accepts kubectl's forms (`svc/web`, `service/shop/web`), `shop/web`, and DNS names from `web` to
    /// `web.shop.svc.cluster.local`. `namespace` is that of a name without one.
    pub fn parse(text: &str, namespace: &str) -> Option<Self> {
        let text = text.trim().to_lowercase();
        let (host, port) = text.split_once(':').map_or((&*text, None), |(host, port)| (host, Some(port)));
        let prefixes = ["svc/", "service/", "services/"];
        let host = prefixes.iter().find_map(|prefix| host.strip_prefix(prefix)).unwrap_or(host);
        let labels: Vec<_> = host.trim_end_matches('.').split('.').collect();
        let (namespace, name) = match (host.split_once('/'), &labels[..]) {
            (Some(both), _) => both,
            (None, [name]) => (namespace, *name),
            (None, [name, namespace] | [name, namespace, "svc", ..]) => (*namespace, *name),
            _ => return None,
        };
        let is_valid = [namespace, name].into_iter().chain(port).all(is_dns_label);
        is_valid.then(|| Self { name: format!("{namespace}/{name}"), port: port.map(String::from) })
    }
}

fn is_dns_label(text: &str) -> bool {
    (1..=63).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_service_is_named_as_for_kubectl_or_dns() {
        for (text, name, port) in [
            ("web", "own/web", None),
            (" SVC/Web:80 ", "own/web", Some("80")),
            ("service/shop/web:http", "shop/web", Some("http")),
            ("shop/web", "shop/web", None),
            ("web.shop", "shop/web", None),
            ("web.shop.svc.cluster.local.:80", "shop/web", Some("80")),
        ] {
            let expected = ServiceName { name: name.into(), port: port.map(String::from) };
            assert_eq!(ServiceName::parse(text, "own"), Some(expected));
        }
        for text in ["s3.amazonaws.com", "10.0.0.0/8", "web:", "http://web", "a/b/c", ""] {
            assert_eq!(ServiceName::parse(text, "own"), None, "{text}");
        }
    }
}
