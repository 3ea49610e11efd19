//! Switches `sync` to loom's types, so that the models need no `RUSTFLAGS`.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cfg=paceline_loom");
}
