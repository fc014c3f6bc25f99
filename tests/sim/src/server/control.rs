//! How commands talk to a lab's server: one JSON request and one answer, over a Unix socket.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown};
use std::os::unix::net::{UnixListener, UnixStream};
use std::thread;

use anyhow::{Context, Result, anyhow};
use ipnet::Ipv4Net;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::nodes::Nodes;
use super::world::World;
use crate::controller::Order;
use crate::lab::Lab;
use crate::scenario::Pairs;

#[derive(Deserialize, Serialize)]
pub enum Request {
    State,
    Change(Change),
    Ec2 { action: String, params: Pairs },
    Reboot { node: String },
    Arp(Ipv4Addr),
    Controller(Order),
}

#[derive(Deserialize, Serialize)]
pub enum Change {
    Faults(Vec<(String, String)>),
    AddCidr(Ipv4Net),
    SetFree { subnet: String, free: usize },
    Fragment { subnet: String },
    Carrier { eni: String, up: bool },
}

type Answer = Result<Value, String>;

pub fn ask(lab: &Lab, request: &Request) -> Result<Value> {
    lab.check_running()?;
    let exchange = || -> Result<Answer> {
        let mut stream = UnixStream::connect(lab.socket())?;
        send(&mut stream, request)?;
        receive(&mut stream)
    };
    let answer = exchange()
        .with_context(|| format!("the lab's server does not answer; see {}", lab.server_log().display()))?;
    answer.map_err(|message| anyhow!(message))
}

pub fn change(lab: &Lab, change: Change) -> Result<()> {
    ask(lab, &Request::Change(change)).map(drop)
}

pub(super) fn serve(listener: &UnixListener, world: &World, nodes: &Nodes) {
    thread::scope(|scope| {
        for mut stream in listener.incoming().flatten() {
            scope.spawn(move || {
                let answer = receive(&mut stream).and_then(|request| match request {
                    Request::State => world.report(),
                    Request::Change(change) => world.change(change).map(|()| Value::Null),
                    Request::Ec2 { action, params } => {
                        Ok(serde_json::to_value(world.operate(&action, params)?)?)
                    }
                    Request::Arp(address) => world.arp(address).map(Value::from),
                    Request::Controller(order) => world.obey(order),
                    Request::Reboot { node } => nodes.reboot(&node).map(|()| Value::Null),
                });
                let answer: Answer = answer.map_err(|error| format!("{error:#}"));
                if let Err(error) = send(&mut stream, &answer) {
                    eprintln!("cannot answer a command: {error:#}");
                }
            });
        }
    });
}

fn send(stream: &mut UnixStream, message: &impl Serialize) -> Result<()> {
    stream.write_all(&serde_json::to_vec(message)?)?;
    Ok(stream.shutdown(Shutdown::Write)?)
}

fn receive<T: DeserializeOwned>(stream: &mut UnixStream) -> Result<T> {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes)?;
    Ok(serde_json::from_slice(&bytes)?)
}
