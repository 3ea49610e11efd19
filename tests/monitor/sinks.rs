//! Delivery, and sinks that are slow, broken or stuck.

use super::*;

/// A rule of each severity, named for it, which all fire while `dial` is above 1.
fn graded(dial: &Hostile) -> MonitorBuilder {
    let rule = |it: Severity| Rule::above(it.to_string(), Hostile::METRIC, 1.0).severity(it);
    let severities = [Severity::Info, Severity::Warning, Severity::Error, Severity::Critical];
    severities.map(rule).into_iter().fold(dial.watched(), MonitorBuilder::rule)
}

#[test]
fn a_sink_gets_only_its_severities_and_all_that_is_queued_before_the_end() {
    let (dial, (sender, got)) = (Hostile::new(), channel());
    let sink = Sink::callback(move |alert| sender.send(alert.severity).unwrap());
    let rig = Rig::new(graded(&dial).sink(sink.min_severity(Severity::Error)));
    dial.set(2.0);
    rig.tick();
    drop(rig.monitor);
    assert_eq!(rig.alerts.iter().count(), 4);
    assert_eq!(got.iter().collect::<Vec<_>>(), [Severity::Error, Severity::Critical]);
}

#[test]
fn the_log_gets_one_escaped_line_an_alert_at_its_level() {
    struct Lines(Mutex<Vec<(log::Level, String)>>);
    impl log::Log for Lines {
        fn enabled(&self, _: &log::Metadata) -> bool {
            true
        }
        fn log(&self, record: &log::Record) {
            let line = record.args().to_string();
            // Other tests log too.
            if record.target() == "paceline::monitor" && line.contains("forged") {
                self.0.lock().unwrap().push((record.level(), line));
            }
        }
        fn flush(&self) {}
    }
    static LINES: Lines = Lines(Mutex::new(Vec::new()));
    log::set_logger(&LINES).unwrap();
    log::set_max_level(log::LevelFilter::Info);

    let dial = Hostile::new();
    let rig = Rig::new(graded(&dial).sink(Sink::log()));
    for value in [2.0, 0.0] {
        dial.set(value);
        rig.news();
    }
    let (levels, lines): (Vec<_>, Vec<_>) = LINES.0.lock().unwrap().drain(..).unzip();
    use log::Level::{Error, Info, Warn};
    assert_eq!(levels, [Info, Warn, Error, Error, Info, Info, Info, Info]);
    assert!(lines.iter().all(|line| !line.contains(char::is_control)), "{lines:?}");
    assert!(lines[7].starts_with("critical \"critical\" resolved"), "{}", lines[7]);
}

#[test]
fn a_sink_that_panics_loses_that_alert_alone() {
    let (dial, (sender, got)) = (Hostile::new(), channel());
    let sink = Sink::callback(move |alert| match alert.severity {
        Severity::Warning => std::panic::resume_unwind(Box::new(())),
        severity => sender.send(severity).unwrap(),
    });
    let rig = Rig::new(graded(&dial).sink(sink));
    dial.set(2.0);
    assert_eq!(rig.news().len(), 4);
    assert_eq!((got.try_iter().count(), rig.monitor.report().dropped_alerts), (3, 1));
}

#[test]
fn a_stuck_sink_holds_up_no_sample_no_other_sink_and_not_the_end() {
    let ((entered, inside), (release, released)) = (channel(), channel::<()>());
    let stuck = Sink::callback(move |_| {
        entered.send(()).unwrap();
        released.recv().unwrap_err();
    });
    let dial = Hostile::new();
    let rig = Rig::new(graded(&dial).sink(stuck));
    for round in 0..1250 {
        dial.set([2.0, 0.0][round % 2]);
        rig.tick();
        (0..4).for_each(|_| drop(rig.alerts.recv_timeout(PATIENCE).unwrap()));
        if round == 0 {
            inside.recv_timeout(PATIENCE).unwrap();
        }
    }
    // One is in the callback, and 4,096 wait.
    assert_eq!(rig.monitor.report().dropped_alerts, 903);
    assert!(rig.monitor.report().to_string().ends_with("903 alerts were dropped"));
    rig.tick();
    assert_eq!(rig.value(Metric::DroppedAlerts, ""), Some(903.0));
    assert!(matches!(rig.monitor.flush(SECOND / 100), Err(Error::Timeout { .. })));

    drop(rig);
    drop(release);
    // Its thread ends as soon as the callback returns, and calls it no more.
    assert_eq!(inside.iter().count(), 0);
}
