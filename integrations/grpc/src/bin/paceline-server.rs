//! The `paceline-server` command.

fn main() -> std::process::ExitCode {
    paceline_grpc::server_main(std::env::args_os()).into()
}
