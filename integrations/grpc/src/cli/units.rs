//! Flags' values that have a unit.

use std::time::Duration;

pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    let time = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    time.ok_or("expected seconds, as in 30 or 0.5")
}

pub fn bytes(text: &str) -> Result<u64, &'static str> {
    let units = [("KiB", 1 << 10), ("MiB", 1 << 20), ("GiB", 1 << 30), ("", 1)];
    let read = |(unit, size)| text.strip_suffix(unit)?.parse::<u64>().ok()?.checked_mul(size);
    units.into_iter().find_map(read).ok_or("expected bytes, as in 1048576, 64KiB, 4MiB or 2GiB")
}
