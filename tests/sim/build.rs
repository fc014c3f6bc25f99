//! Compiles the definitions of kubelet's gRPC APIs without protoc.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files = ["device_plugin.proto", "dra.proto", "plugin_registration.proto", "pod_resources.proto"];
    Ok(tonic_prost_build::configure().compile_fds(protox::compile(files, ["proto"])?)?)
}
