//! Compiles the gRPC client without protoc.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let definitions = protox::compile(["pod_resources.proto"], ["proto"])?;
    Ok(tonic_prost_build::configure().build_server(false).compile_fds(definitions)?)
}
