//! Trouble that must not pass in silence, and that no result can carry.

/// Prints `message` to standard error, as one write.
pub(super) fn warn(message: std::fmt::Arguments<'_>) {
    let line = format!("paceline: {message}\n");
    let _ = std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes());
}
