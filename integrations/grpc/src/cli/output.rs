//! What the command prints. Unlike `println!`, it survives a reader that has gone: the last save
//! must still be made.

use std::io::Write;

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

pub fn say(line: std::fmt::Arguments<'_>) {
    let _ = writeln!(std::io::stdout(), "{line}");
}

pub fn warn(line: std::fmt::Arguments<'_>) {
    let _ = writeln!(std::io::stderr(), "{line}");
}
