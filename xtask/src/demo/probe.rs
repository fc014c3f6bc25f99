//! Measures a connection's source address as the far end sees it. Both ends run inside a lab.

use std::io::{self, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result};

pub const READY: &str = "listening";
const PATIENCE: Duration = Duration::from_secs(10);

/// Tells each caller the address that its connection came from.
pub fn reflect(address: SocketAddr, connections: usize) -> Result<()> {
    let listener = TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
    println!("{READY}");
    for _ in 0..connections {
        let (mut stream, caller) = listener.accept()?;
        writeln!(stream, "{}", caller.ip())?;
    }
    Ok(())
}

/// Prints what [`reflect`] at `address` says.
pub fn ask(address: SocketAddr) -> Result<()> {
    let mut stream = TcpStream::connect_timeout(&address, PATIENCE)
        .with_context(|| format!("cannot connect to {address}"))?;
    stream.set_read_timeout(Some(PATIENCE))?;
    io::copy(&mut stream, &mut io::stdout()).with_context(|| format!("{address} did not answer"))?;
    Ok(())
}
