//! A stand-in for kubelet's exec endpoint, which gives the same output for every command. The API server speaks
//! SPDY/3.1 to it, as to a real kubelet.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;

use eniac_e2e::Host;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection, StreamOwned};

const UPGRADE: &str = "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: SPDY/3.1\r\n\
                       X-Stream-Protocol-Version: v4.channel.k8s.io\r\n\r\n";
const SYN_STREAM: [u8; 4] = [0x80, 3, 0, 1];
const SYN_REPLY: [u8; 4] = [0x80, 3, 0, 2];
const FIN: u8 = 1;
/// All the headers that one side sends are one zlib stream, which begins with these bytes.
const ZLIB_HEADER: [u8; 2] = [0x78, 1];
/// A count of no headers as an uncompressed block, and the empty block that flushes it.
const NO_HEADERS: [u8; 14] = [0, 4, 0, 0xfb, 0xff, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff];

#[derive(Clone, Copy, PartialEq)]
pub enum Behaviour {
    Answers,
    /// The command starts, and never prints anything.
    CommandHangs,
    /// The connection opens, and nothing follows.
    KubeletHangs,
}

impl Behaviour {
    pub fn port(self) -> u16 {
        10_250 + self as u16
    }
}

/// Serves each behaviour's port on `host` until the process ends.
pub fn start(host: &Host, output: String) {
    let pem = host.run(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout - -subj /CN=kubelet",
    );
    let certificate = CertificateDer::from_pem_slice(pem.as_bytes()).unwrap();
    let key = PrivateKeyDer::from_pem_slice(pem.as_bytes()).unwrap();
    #[expect(deprecated, reason = "ring is the only provider that the workspace builds")]
    let builder = ServerConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
    let config = Arc::new(
        builder
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![certificate], key)
            .unwrap(),
    );
    let output: &str = output.leak();
    for behaviour in [Behaviour::Answers, Behaviour::CommandHangs, Behaviour::KubeletHangs] {
        let (listener, config): (TcpListener, _) = (host.listen(behaviour.port()), config.clone());
        thread::spawn(move || {
            // The listener's timeout ends some calls of `accept` with an error.
            for socket in listener.incoming().flatten() {
                let config = config.clone();
                thread::spawn(move || serve(socket, config, behaviour, output));
            }
        });
    }
}

fn serve(
    mut socket: TcpStream,
    config: Arc<ServerConfig>,
    behaviour: Behaviour,
    output: &str,
) -> io::Result<u64> {
    socket.set_nodelay(true)?;
    if behaviour == Behaviour::KubeletHangs {
        return io::copy(&mut socket, &mut io::sink());
    }
    let mut stream =
        BufReader::new(StreamOwned::new(ServerConnection::new(config).map_err(io::Error::other)?, socket));
    (&mut stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).for_each(drop);
    stream.get_mut().write_all(UPGRADE.as_bytes())?;

    // The client opens a stream for the exit status, for standard output and for standard error, in this order.
    let mut ids = Vec::new();
    while ids.len() < 3 {
        let (kind, body) = read_frame(&mut stream)?;
        if let (SYN_STREAM, Some(id)) = (kind, body.first_chunk::<4>()) {
            let zlib_header: &[u8] = if ids.is_empty() { &ZLIB_HEADER } else { &[] };
            write_frame(stream.get_mut(), SYN_REPLY, 0, &[id, zlib_header, &NO_HEADERS].concat())?;
            ids.push(*id);
        }
    }
    if behaviour == Behaviour::Answers {
        for (id, data) in ids.into_iter().zip([r#"{"status":"Success"}"#, output, ""]).rev() {
            write_frame(stream.get_mut(), id, FIN, data.as_bytes())?;
        }
    }
    io::copy(&mut stream, &mut io::sink())
}

/// A frame has its type or its stream's id, a byte of flags, three bytes of length, and its body.
fn read_frame(stream: &mut impl Read) -> io::Result<([u8; 4], Vec<u8>)> {
    let (mut kind, mut length) = ([0; 4], [0; 4]);
    stream.read_exact(&mut kind)?;
    stream.read_exact(&mut length)?;
    let mut body = vec![0; u32::from_be_bytes(length) as usize & 0xff_ffff];
    stream.read_exact(&mut body).map(|()| (kind, body))
}

fn write_frame(stream: &mut impl Write, kind: [u8; 4], flags: u8, body: &[u8]) -> io::Result<()> {
    let length = (u32::from(flags) << 24 | body.len() as u32).to_be_bytes();
    stream.write_all(&[&kind, &length, body].concat())
}
