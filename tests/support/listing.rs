//! Compares names that are no Rust items with their listings in `api/text`.
#![allow(dead_code, reason = "each test binary needs only part of it")]

use std::collections::BTreeSet;

/// Fails unless the file at `path` has exactly `lines`, in any order.
#[track_caller]
pub fn check(path: &str, lines: impl IntoIterator<Item = String>) {
    let text = std::fs::read_to_string(path).unwrap();
    let listed: BTreeSet<_> = text.lines().map(String::from).collect();
    let now: BTreeSet<_> = lines.into_iter().collect();
    let gone = listed.difference(&now).map(|line| format!("\n- {line}"));
    let new = now.difference(&listed).map(|line| format!("\n+ {line}"));
    let changes: String = gone.chain(new).collect();
    assert!(changes.is_empty(), "{path}: a line that is gone breaks users; add new ones{changes}");
}

/// For each series of Prometheus text: its name, its type, and its labels but `without`. The
/// values of `phase` and `bottleneck` are the library's own, so they are part of the line.
pub fn series(text: &str, without: &str) -> Vec<String> {
    let (mut family, mut lines) = ("", Vec::new());
    for line in text.split_terminator('\n') {
        family = line.strip_prefix("# TYPE ").unwrap_or(family);
        if line.starts_with('#') {
            continue;
        }
        // Without their escapes, quotes only open and close values.
        let line = line.replace(r"\\", "").replace("\\\"", "");
        let parts: Vec<_> = line.split('"').collect();
        let labels = parts.chunks_exact(2).filter_map(|pair| {
            match pair[0].rsplit(['{', ',']).next()?.strip_suffix('=')? {
                label if label == without => None,
                label @ ("phase" | "bottleneck") => Some(format!(" {label}={}", pair[1])),
                label => Some(format!(" {label}")),
            }
        });
        lines.push(family.to_owned() + &labels.collect::<String>());
    }
    lines
}
