//! What is posted to an Alertmanager, and what happens when nobody takes it.

use serde_json::json;

use super::http::Mailbox;
use super::*;

fn rig(dial: &Hostile, url: String) -> Rig {
    let rule = Rule::above("high", Hostile::METRIC, 1.0).severity(Severity::Critical);
    Rig::new(dial.watched().rule(rule).label("run", "7").sink(Sink::alertmanager(url)))
}

#[test]
fn it_posts_an_alert_then_reminders_then_the_resolution() {
    let (dial, mailbox) = (Hostile::new(), Mailbox::new());
    let rig = rig(&dial, mailbox.url() + "/prefix/");
    let labels =
        json!({ "alertname": "high", "severity": "critical", "subject": HOSTILE, "run": "7" });
    let expect = |resolved: bool| {
        let (line, body) = mailbox.take("200 OK");
        assert_eq!(line, "POST /prefix/api/v2/alerts HTTP/1.1");
        assert_eq!((&body[0]["labels"], body[0]["endsAt"].is_string()), (&labels, resolved));
        assert!(body[0]["annotations"]["summary"].is_string() && body[1].is_null());
    };
    dial.set(2.0);
    rig.tick();
    expect(false);
    (1..29).for_each(|_| drop(rig.news()));
    assert!(mailbox.is_empty());
    rig.tick();
    expect(false);
    assert_eq!(rig.news(), [""; 0], "other sinks get no reminder");
    dial.set(0.0);
    rig.tick();
    expect(true);
    rig.time.advance(60 * SECOND);
    rig.news();
    assert!(mailbox.is_empty() && rig.monitor.report().dropped_alerts == 0);
}

#[test]
fn a_post_that_fails_is_counted_and_a_reminder_makes_up_for_it() {
    let (dial, mailbox) = (Hostile::new(), Mailbox::new());
    let rig = rig(&dial, mailbox.url());
    let dropped = || rig.monitor.flush(PATIENCE).map(|()| rig.monitor.report().dropped_alerts);
    dial.set(2.0);
    rig.tick();
    mailbox.take(&format!("307 Elsewhere\r\nLocation: {}", mailbox.url()));
    assert_eq!(dropped().unwrap(), 1);
    rig.time.advance(30 * SECOND);
    rig.tick();
    assert_eq!(mailbox.take("500 Broken").1[0]["labels"]["alertname"], "high");
    assert_eq!(dropped().unwrap(), 1, "a reminder is no new alert");

    // A server that never answers.
    dial.set(0.0);
    rig.tick();
    let _silent = mailbox.accept();
    rig.tick();
    assert_eq!(rig.value(Metric::DroppedAlerts, ""), Some(1.0));
    assert_eq!(dropped().unwrap(), 2);
}

#[test]
fn a_url_that_cannot_work_is_refused() {
    let address = Mailbox::new().url().replace("http://", "");
    let forms = ["@", "https://@", "http://", "http://@0000", "http://@/a b", "http://@/\r\nA: b"];
    for url in forms.map(|form| form.replace('@', &address)) {
        let error = Monitor::builder().sink(Sink::alertmanager(&url)).build().unwrap_err();
        assert!(error.to_string().starts_with("an Alertmanager's URL"), "{url}: {error}");
    }
}

#[test]
fn reminders_that_do_not_fit_in_the_queue_follow_at_the_next_sample() {
    let (mailbox, (cluster, nodes)) = (Mailbox::new(), cluster(700));
    let rules = ["a", "b", "c"].map(|name| Rule::below(name, Metric::NodeUp, 1.0));
    let builder = Monitor::builder().cluster(&cluster).sink(Sink::alertmanager(mailbox.url()));
    let rig = Rig::new(rules.into_iter().fold(builder, MonitorBuilder::rule));
    let posted = |count: usize| {
        rig.tick();
        let mut labels = Vec::new();
        while labels.len() < count {
            let (_, body) = mailbox.take("200 OK");
            labels.extend(body.as_array().unwrap().iter().map(|it| it["labels"].to_string()));
        }
        rig.monitor.flush(PATIENCE).unwrap();
        labels
    };
    nodes.iter().for_each(|node| node.fail().unwrap());
    let mut news = posted(2100);
    rig.time.advance(30 * SECOND);
    let mut reminders = [posted(2048), posted(52), posted(0)].concat();
    news.sort();
    reminders.sort();
    assert!(news == reminders && mailbox.is_empty());
    assert_eq!(rig.monitor.report().dropped_alerts, 0);
}

#[test]
fn an_interval_too_long_for_reminders_is_refused() {
    let mailbox = Mailbox::new();
    let build =
        |it| Monitor::builder().interval(it).sink(Sink::alertmanager(mailbox.url())).build();
    build(60 * SECOND).unwrap();
    let error = build(61 * SECOND).unwrap_err().to_string();
    assert_eq!(error, "interval is 61s, expected at most 60 s with an Alertmanager");
}

#[test]
fn every_post_has_the_start_and_a_resolution_is_repeated_for_five_minutes() {
    let (dial, mailbox) = (Hostile::new(), Mailbox::new());
    let rig = rig(&dial, mailbox.url());
    let posted_after = |seconds: u32| {
        rig.time.advance(seconds * SECOND);
        rig.tick();
        let (_, body) = mailbox.take("200 OK");
        assert!(body[1].is_null(), "{body}");
        ["startsAt", "endsAt"].map(|key| body[0][key].as_str().map(str::to_owned))
    };
    dial.set(2.0);
    let fired = posted_after(0);
    assert!(fired[0].is_some() && posted_after(30) == fired);
    dial.set(0.0);
    let resolved = posted_after(0);
    assert!(resolved[0] == fired[0] && resolved[1] > fired[0]);
    (0..3).for_each(|_| assert_eq!(posted_after(90), resolved));
    rig.time.advance(90 * SECOND);
    rig.news();
    assert!(mailbox.is_empty());

    // An alert that fires again is a new one, which the last resolution must not end.
    for value in [2.0, 0.0] {
        dial.set(value);
        posted_after(0);
    }
    dial.set(2.0);
    let again = posted_after(0);
    assert!(again[0] > resolved[1] && again[1].is_none() && posted_after(90) == again);
}
