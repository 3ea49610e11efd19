//! Generates the messages and stubs, with no need for `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files = protox::compile(
        ["paceline/v1/parameter_server.proto", "paceline/v1/steering.proto"],
        ["proto"],
    )?;
    Ok(tonic_prost_build::configure().bytes(".").compile_fds(files)?)
}
