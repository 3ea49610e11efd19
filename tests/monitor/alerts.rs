//! When rules fire and resolve.

use super::*;

const NOTHING: [&str; 0] = [];

#[test]
fn an_alert_fires_once_after_its_hold_and_resolves_once() {
    let dial = Dial::default();
    let rule = Rule::above("high", Metric::Custom, 1.0).hold(2 * SECOND).severity(Severity::Error);
    let rig = Rig::new(dial.watched("x").rule(rule));
    let mut news = Vec::new();
    for (second, value) in (1..).zip([2.0, 2.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 0.0, 0.0]) {
        dial.set(value);
        news.extend(rig.news().into_iter().map(|line| format!("{second}: {line}")));
        if second == 7 {
            let alert = &rig.monitor.report().alerts[0];
            assert_eq!((alert.since, alert.severity), (at(4), Severity::Error));
            assert_eq!(alert.to_string(), r#"error "high" firing: paceline_custom of "x" is 5"#);
            assert_eq!(rig.value(Metric::FiringAlerts, ""), Some(1.0));
        }
    }
    assert_eq!(news, ["6: +high x", "9: -high x"]);
    assert_eq!(rig.monitor.report().alerts, []);
}

#[test]
fn random_values_raise_what_a_plain_model_does() {
    let (dial, mut random) = (Dial::default(), fastrand::Rng::with_seed(9));
    let rule = Rule::below("low", Metric::Custom, 0.0).hold(3 * SECOND);
    let (rig, mut streak) = (Rig::new(dial.watched("x").rule(rule)), 0);
    for _ in 0..500 {
        let value = [-1.0, -2.0, -3.0, f64::NEG_INFINITY, 0.0, f64::NAN][random.usize(..6)];
        dial.set(value);
        let before = streak;
        streak = if value < 0.0 { streak + 1 } else { 0 };
        let expected = match (before, streak) {
            (_, 4) => &["+low x"][..],
            (4.., 0) => &["-low x"],
            _ => &[],
        };
        assert_eq!(rig.news(), expected);
    }
}

#[test]
fn a_stalled_version_refused_pushes_and_a_large_gradient() {
    let store = store();
    let rig = Rig::new(
        Monitor::builder()
            .store(&store)
            .rule(Rule::unchanged("stalled", Metric::Version).hold(2 * SECOND))
            .rule(Rule::above("refused", Metric::RefusedPushes, 1.0).per_second())
            .rule(Rule::above("exploding", Metric::GradNorm, 100.0)),
    );
    let push = |value: f32| assert_eq!(store.push([("w", &[value; 2])]).is_ok(), value.is_finite());
    push(1.0);
    assert_eq!(rig.news(), NOTHING);
    (0..2).for_each(|_| push(f32::NAN));
    assert_eq!(rig.news(), ["+refused"]);
    assert_eq!(rig.news(), ["+stalled", "-refused"]);
    (0..3).for_each(|_| push(f32::NAN));
    rig.time.advance(3 * SECOND);
    assert_eq!(rig.news(), NOTHING);
    push(1000.0);
    assert_eq!(rig.news(), ["-stalled", "+exploding"]);
    push(1.0);
    assert_eq!(rig.news(), ["-exploding"]);
}

#[test]
fn subjects_are_judged_apart_and_followed_by_name() {
    let fleet = Fleet::new();
    let register = |name| fleet.register(name, DeviceSpec::new()).unwrap();
    let [a, b, c] = ["a", "b", "c"].map(register);
    let hot = |name| Rule::above(name, Metric::DeviceTemperatureCelsius, 85.0);
    let errors = Rule::above("errors", Metric::DeviceErrors, 0.0).per_second();
    let builder = Monitor::builder().fleet(&fleet).rule(hot("hot")).rule(errors);
    let rig = Rig::new(builder.rule(hot("only").subject("c")));
    for (device, degrees, errors) in [(&a, 90.0, 0), (&b, 50.0, 10), (&c, 90.0, 20)] {
        device.record(Telemetry::new().temperature_celsius(degrees).errors(errors)).unwrap();
    }
    assert_eq!(rig.news(), ["+hot a", "+hot c", "+only c"]);
    // The others move up a place, and their counters must not seem to jump.
    fleet.remove("a");
    assert_eq!(rig.news(), ["-hot a"]);
    // A counter that starts again has still counted something.
    register("b").record(Telemetry::new().errors(1)).unwrap();
    assert_eq!(rig.news(), ["+errors b"]);
}

#[test]
fn a_rule_follows_a_thousand_subjects_and_counts_the_rest() {
    let (cluster, nodes) = cluster(1200);
    let down = Rule::below("down", Metric::NodeUp, 1.0);
    let rig = Rig::new(Monitor::builder().cluster(&cluster).rule(down));
    nodes.iter().for_each(|node| node.fail().unwrap());
    assert_eq!([rig.news().len(), rig.news().len()], [1000, 0]);
    assert_eq!(rig.value(Metric::UntrackedAlerts, ""), Some(200.0));
    assert!(rig.monitor.report().to_string().ends_with("\nand 990 more alerts"));
    nodes[0].recover().unwrap();
    assert_eq!(rig.news(), ["-down n0", "+down n1000"]);
}

#[test]
fn hostile_names_stay_text_in_reports_and_json() {
    let rule = Rule::below(HOSTILE, Metric::DeviceJobs, 1.0);
    let report = Rig::new(Hostile::new().watched().rule(rule)).monitor.report();
    let text = report.to_string();
    let breaks: String = text.matches(|it: char| it.is_control() || it == '\u{2028}').collect();
    assert_eq!(breaks, "\n", "{text}");
    let json = serde_json::to_string(&report).unwrap();
    assert!(!json.contains(char::is_control));
    let alert = &serde_json::from_str::<serde_json::Value>(&json).unwrap()["alerts"][0];
    assert_eq!([&alert["rule"], &alert["subject"]], [HOSTILE; 2]);
}

#[test]
fn a_loss_that_becomes_nan_is_missing() {
    let dial = Dial::default();
    let builder = dial.watched("loss").custom("other", "A test's own", || 0.0);
    let rig = Rig::new(builder.rule(Rule::missing("nan", Metric::Custom)));
    assert_eq!(rig.news(), NOTHING);
    dial.set(f64::NAN);
    assert_eq!(rig.news(), ["+nan loss"]);
    assert_eq!(rig.news(), NOTHING);
    dial.set(1.0);
    assert_eq!(rig.news(), ["-nan loss"]);
}

#[test]
fn a_subject_that_can_never_exist_is_refused() {
    let pod = pod(Mode::asynchronous(), 1, &ManualClock::new());
    let build = |metric, subject: &str| {
        let rule = Rule::above("r", metric, 1.0).subject(subject);
        Dial::default().watched("loss").pod(&pod).interval(None).rule(rule).build()
    };
    for (metric, right, wrong) in
        [(Metric::Custom, "loss", "los"), (Metric::TimeShare, "synchronization", "synchronisation")]
    {
        build(metric, right).unwrap();
        let error = build(metric, wrong).unwrap_err().to_string();
        assert!(error.starts_with(&format!("a rule's subject is {wrong:?}")), "{error}");
    }
    build(Metric::NodeUp, "yet to come").unwrap();
}

#[test]
fn a_sample_within_the_interval_upsets_no_rule_that_compares() {
    let (dial, time, hour) = (Dial::default(), ManualClock::new(), 3600 * SECOND);
    let builder = dial.watched("x").clock(time.clock()).interval(hour);
    let monitor = builder
        .rule(Rule::above("rising", Metric::Custom, 0.0).per_second())
        .rule(Rule::unchanged("flat", Metric::Custom))
        .rule(Rule::above("high", Metric::Custom, 5.0))
        .build()
        .unwrap();
    let firing = |later, value| {
        time.advance(later);
        dial.set(value);
        monitor.sample();
        Vec::from_iter(monitor.report().alerts.into_iter().map(|alert| alert.rule))
    };
    assert_eq!(firing(hour, 1.0), ["rising"]);
    assert_eq!(firing(SECOND, 1.0), ["rising"]);
    assert_eq!(firing(SECOND, 9.0), ["rising", "high"]);
    // This is compared with the sample of an hour ago.
    assert_eq!(firing(hour - 2 * SECOND, 9.0), ["rising", "high"]);
    assert_eq!(firing(hour, 9.0), ["flat", "high"]);
}

#[test]
fn a_custom_counter_that_falls_has_started_again_and_a_gauge_has_not() {
    for (name, expected) in [("seen_total", &["+rising seen_total"][..]), ("level", &[])] {
        let (dial, rule) = (Dial::default(), Rule::above("rising", Metric::Custom, 0.0));
        dial.set(9.0);
        let rig = Rig::new(dial.watched(name).rule(rule.per_second()));
        dial.set(2.0);
        assert_eq!(rig.news(), expected);
    }
}
