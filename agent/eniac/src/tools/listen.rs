//! Listening at a port or a path.

use std::convert::Infallible;
use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::Path;

use axum::Router;
use tokio::net::{TcpListener, UnixListener, UnixStream};
use tonic::service::Routes;
use tonic::transport::Server;

use crate::settings::Bind;

pub enum Listener {
    Tcp(TcpListener),
    Unix(UnixListener),
}

pub async fn bind(bind: &Bind) -> io::Result<Listener> {
    match bind {
        Bind::Tcp(address) => TcpListener::bind(address).await.map(Listener::Tcp),
        Bind::Unix(path) => bind_path(path).await.map(Listener::Unix),
    }
}

/// Replaces a socket that nobody listens at, and nothing else.
async fn bind_path(path: &Path) -> io::Result<UnixListener> {
    path.parent().map(fs::create_dir_all).transpose()?;
    if fs::symlink_metadata(path).is_ok_and(|found| found.file_type().is_socket())
        && UnixStream::connect(path).await.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
    {
        fs::remove_file(path)?;
    }
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o660))?;
    Ok(listener)
}

impl Listener {
    pub fn serve_http(self, router: Router) {
        match self {
            Self::Tcp(listener) => tokio::spawn(axum::serve(listener, router).into_future()),
            Self::Unix(listener) => tokio::spawn(axum::serve(listener, router).into_future()),
        };
    }

    pub fn serve_grpc(self, services: Routes) {
        let server = Server::builder().add_routes(services);
        match self {
            Self::Tcp(listener) => tokio::spawn(server.serve_with_incoming(connections(listener))),
            Self::Unix(listener) => tokio::spawn(server.serve_with_incoming(connections(listener))),
        };
    }
}

/// axum's way of accepting pauses after a failure, where tonic's would spin.
fn connections<L: axum::serve::Listener>(
    listener: L,
) -> impl futures::Stream<Item = Result<L::Io, Infallible>> {
    futures::stream::unfold(listener, |mut listener| async {
        Some((Ok(listener.accept().await.0), listener))
    })
}
