//! The agent's socket. Each request goes to the event loop, which alone has the state.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;
use std::time::Duration;

use eniac_cni::protocol::{Envelope, LONGEST_REQUEST, Problem, Request, Response, SOCKET, VERSION};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use crate::daemon::{Event, Events};

const PATIENCE: Duration = Duration::from_secs(10);

fn failed(error: io::Error) -> Problem {
    Problem::new(format!("could not use {SOCKET}: {error}"), "Run eniac as root, with /run writable.")
}

/// The lock that makes this the node's only eniac.
pub fn lock() -> Result<File, Problem> {
    lock_named("eniac", "another eniac is running on this node")
}

/// The kernel releases it however the process ends.
pub fn lock_named(name: &str, if_taken: &str) -> Result<File, Problem> {
    let socket = Path::new(SOCKET);
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(socket.parent().unwrap_or(socket))
        .map_err(failed)?;
    let lock = File::create(socket.with_file_name(format!("{name}.lock"))).map_err(failed)?;
    lock.try_lock().map_err(|error| match error {
        TryLockError::WouldBlock => Problem::new(if_taken, "Stop it first."),
        TryLockError::Error(error) => failed(error),
    })?;
    Ok(lock)
}

/// Returns the lock.
pub fn start(events: Events) -> Result<File, Problem> {
    let (socket, lock) = (Path::new(SOCKET), lock()?);
    fs::remove_file(socket)
        .or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(failed(error)) })?;
    let listener = UnixListener::bind(socket).map_err(failed)?;
    fs::set_permissions(socket, Permissions::from_mode(0o600)).map_err(failed)?;

    tokio::spawn(async move {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => drop(tokio::spawn(serve(stream, events.clone()))),
                Err(error) => {
                    tracing::warn!("could not accept a connection: {error}");
                    sleep(Duration::from_millis(100)).await;
                }
            }
        }
    });
    Ok(lock)
}

async fn serve(mut stream: UnixStream, events: Events) -> io::Result<()> {
    let (reader, mut writer) = stream.split();
    let mut reader = BufReader::new(reader.take(LONGEST_REQUEST));
    let mut line = Vec::new();
    timeout(PATIENCE, reader.read_until(b'\n', &mut line)).await??;
    let response = match parse(&line) {
        Ok(request) => {
            let (reply, response) = oneshot::channel();
            let may_wait = matches!(request, Request::Add { .. } | Request::Branch { .. });
            events.send(Event::Request(request, reply));
            tokio::select! {
                response = response => response.map_err(io::Error::other)?,
                // The plugin has gone, and dropping the channel withdraws its ADD.
                _ = reader.read_u8(), if may_wait => return Ok(()),
            }
        }
        Err(reason) => Response::Refused(Problem::new(
            format!("the agent cannot read the request: {reason}"),
            "Use the plugin and the command line of the agent's own release.",
        )),
    };
    let mut line = serde_json::to_vec(&response)?;
    line.push(b'\n');
    timeout(PATIENCE, writer.write_all(&line)).await?
}

fn parse(line: &[u8]) -> Result<Request, String> {
    match serde_json::from_slice(line).map_err(|error| error.to_string())? {
        Envelope { version: VERSION, request } => Ok(request),
        Envelope { version, .. } => Err(format!("it is of version {version}, not {VERSION}")),
    }
}
