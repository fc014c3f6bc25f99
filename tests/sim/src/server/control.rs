//! How commands talk to a lab's server: one JSON request and one answer, over a Unix socket.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::thread;

use anyhow::{Context, Result, anyhow};
use ipnet::Ipv4Net;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::world::World;
use crate::lab::Lab;

#[derive(Deserialize, Serialize)]
pub enum Request {
    State,
    Faults(Vec<(String, String)>),
    AddCidr(Ipv4Net),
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

pub fn serve(listener: &UnixListener, world: &World) {
    thread::scope(|scope| {
        for mut stream in listener.incoming().flatten() {
            scope.spawn(move || {
                let answer = receive(&mut stream).and_then(|request| world.control(request));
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
