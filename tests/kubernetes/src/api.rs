//! Calls the API server through `kubectl proxy`, because a process for each of 100,000 requests would take too long.

use std::io::{Read, Write};
use std::net::Ipv4Addr;
use std::ops::Range;
use std::process::{Child, Stdio};
use std::thread;

use eniac_e2e::{Family, Host, wait_timeout};
use serde_json::Value;

use crate::{Cluster, eventually};

const PROXY_PORT: u16 = 8001;
const THREADS: usize = 16;

pub struct Api {
    control: Host,
    proxy: Child,
}

impl Api {
    pub fn start(cluster: &Cluster) -> Self {
        let mut command = cluster.kubectl_command(&["proxy", &format!("--port={PROXY_PORT}")]);
        let api =
            Self { control: cluster.host("control"), proxy: command.stdout(Stdio::null()).spawn().unwrap() };
        eventually("the proxy listens", || api.connect().is_ok());
        api
    }

    fn connect(&self) -> std::io::Result<std::net::TcpStream> {
        self.control.dial(0, Ipv4Addr::LOCALHOST.at(PROXY_PORT), wait_timeout())
    }

    pub fn create(&self, path: &str, object: &Value) {
        self.call("POST", path, "application/json", object);
    }

    pub fn patch(&self, path: &str, changes: &Value) {
        self.call("PATCH", path, "application/merge-patch+json", changes);
    }

    fn call(&self, method: &str, path: &str, content_type: &str, body: &Value) {
        let body = body.to_string();
        let headers =
            format!("Host: localhost\r\nContent-Type: {content_type}\r\nContent-Length: {}", body.len());
        let mut response = String::new();
        // A new namespace refuses pods until a controller has created its service account.
        eventually(&format!("{method} {path} is accepted"), || {
            let mut stream = self.connect().unwrap();
            write!(stream, "{method} {path} HTTP/1.0\r\n{headers}\r\n\r\n{body}").unwrap();
            response.clear();
            stream.read_to_string(&mut response).unwrap();
            !response.contains("error looking up service account")
        });
        assert!(response.starts_with("HTTP/1.0 20"), "{method} {path}: {response}");
    }

    /// Does `work` for each number, on several threads.
    pub fn for_each(&self, numbers: Range<usize>, work: impl Fn(usize) + Sync) {
        thread::scope(|scope| {
            for first in 0..THREADS {
                let (numbers, work) = (numbers.clone().skip(first).step_by(THREADS), &work);
                scope.spawn(move || numbers.for_each(work));
            }
        });
    }
}

impl Drop for Api {
    fn drop(&mut self) {
        let _ = (self.proxy.kill(), self.proxy.wait());
    }
}
