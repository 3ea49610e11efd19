//! The table, in Markdown, a row at a time.

use std::path::Path;

use crate::Result;
use crate::measure::quantile;
use crate::plot::{self, Panel};

/// What a row is held to. Smaller figures are better: they are times or sizes.
#[derive(Clone, Copy)]
pub enum Target {
    /// The other figure is at least this many times ours.
    Ahead(f64),
    /// Ours is at most this many times the other.
    Within(f64),
    /// Ours exceeds the other by less than this, in the row's unit.
    Above(f64),
    /// Shown for scale only.
    None,
}

/// Prints rows, and counts the targets met.
pub struct Report {
    met: usize,
    missed: usize,
    panels: Vec<Panel>,
}

impl Report {
    pub fn start() -> Self {
        let cpus = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let model = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let set = paceline::InstructionSet::active().map_or("?".into(), |set| set.to_string());
        println!("{}, {cores} cores, {set}\n", model.map_or("Unknown CPU", |(_, name)| name));
        println!("| work | paceline | against | its figure | result | target | met |");
        println!("|---|---|---|---|---|---|---|");
        Self { met: 0, missed: 0, panels: Vec::new() }
    }

    /// A row of two times, in seconds.
    pub fn time(&mut self, work: &str, ours: f64, against: &str, theirs: f64, target: Target) {
        self.row(work, ours, against, theirs, target, show_seconds);
    }

    /// A row for `least`, the time of a part of the work that cannot be left out.
    pub fn limit(&mut self, work: &str, ours: f64, part: &str, least: f64) {
        self.time(work, ours, &format!("*limit:* {part}"), least, Target::None);
    }

    /// A row for the `q` quantile of both curves, and a panel of the plot.
    pub fn tail(&mut self, work: &str, q: f64, mut panel: Panel, target: Target) {
        let [ours, theirs] = panel.curves.each_mut().map(|(_, samples)| quantile(samples, q));
        self.time(work, ours, &format!("`{}`", panel.curves[1].0), theirs, target);
        self.panels.push(panel);
    }

    /// A row of two sizes, in bytes.
    pub fn bytes(&mut self, work: &str, ours: f64, against: &str, theirs: f64, target: Target) {
        self.row(work, ours, against, theirs, target, show_bytes);
    }

    /// A row of two figures in any unit, which `show` writes.
    pub fn row(
        &mut self,
        work: &str,
        ours: f64,
        against: &str,
        theirs: f64,
        target: Target,
        show: fn(f64) -> String,
    ) {
        let ahead = format!("{}× as fast", digits(theirs / ours));
        let cost = format!("{}× the cost", digits(ours / theirs));
        let (result, goal, met) = match target {
            Target::Ahead(n) => (ahead, format!("≥ {n}×"), Some(theirs >= n * ours)),
            Target::Within(n) => (cost, format!("≤ {n}×"), Some(ours <= n * theirs)),
            Target::Above(most) => {
                let more = ours - theirs;
                (format!("{} more", show(more)), format!("< {}", show(most)), Some(more < most))
            }
            Target::None => (if ours <= theirs { ahead } else { cost }, String::new(), None),
        };
        self.met += usize::from(met == Some(true));
        self.missed += usize::from(met == Some(false));
        let met = met.map_or("", |met| if met { "yes" } else { "**no**" });
        let (ours, theirs) = (show(ours), show(theirs));
        println!("| {work} | {ours} | {against} | {theirs} | {result} | {goal} | {met} |");
    }

    pub fn finish(mut self) -> Result {
        println!("\n{} targets met, {} missed", self.met, self.missed);
        if !self.panels.is_empty() {
            let file = Path::new(env!("CARGO_MANIFEST_DIR")).join("latency.svg");
            plot::draw(&mut self.panels, &file)?;
            eprintln!("the plot is in {}", file.display());
        }
        Ok(())
    }
}

pub fn show_seconds(seconds: f64) -> String {
    scaled(seconds, &[(1.0, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns")])
}

fn show_bytes(bytes: f64) -> String {
    scaled(bytes, &[(1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1.0, "B")])
}

/// `value` in the largest of `units` that it reaches.
fn scaled(value: f64, units: &[(f64, &str)]) -> String {
    let smallest = &units[units.len() - 1];
    let (size, unit) = units.iter().find(|(size, _)| value.abs() >= *size).unwrap_or(smallest);
    format!("{} {unit}", digits(value / size))
}

/// About three significant digits.
fn digits(value: f64) -> String {
    let decimals = [100.0, 10.0].iter().take_while(|&&limit| value.abs() < limit).count();
    format!("{value:.decimals$}")
}
