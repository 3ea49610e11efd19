//! Prints a crate's public API, an item a line, from rustdoc's JSON.

use std::collections::BTreeSet;

/// Automatic traits that no program on stable Rust can name.
const UNNAMEABLE: [&str; 2] = ["core::marker::Freeze", "core::marker::UnsafeUnpin"];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let json = std::env::args().nth(1).ok_or("usage: list-api RUSTDOC_JSON")?;
    let api = public_api::Builder::from_rustdoc_json(json).omit_blanket_impls(true).build()?;
    let mut seen = BTreeSet::new();
    for line in api.items().map(ToString::to_string) {
        // Gaining a trait breaks nobody, so its absence is no promise.
        let promise = !line.contains(" !core::") && !UNNAMEABLE.iter().any(|it| line.contains(it));
        if promise && seen.insert(line.clone()) {
            println!("{line}");
        }
    }
    Ok(())
}
