//! What a webhook posts, and what happens when nobody takes it.

use serde_json::json;

use super::http::Mailbox;
use super::*;

fn rig(dial: &Dial, url: String) -> Rig {
    let rule = Rule::above("high", Metric::Custom, 1.0).severity(Severity::Critical);
    Rig::new(dial.watched(HOSTILE).rule(rule).label("run", "7").sink(Sink::webhook(url)))
}

#[test]
fn it_posts_an_alert_then_reminders_then_the_resolution() {
    let (dial, mailbox) = (Dial::default(), Mailbox::new());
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
    let (dial, mailbox) = (Dial::default(), Mailbox::new());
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
        let error = Monitor::builder().sink(Sink::webhook(&url)).build().unwrap_err();
        assert!(error.to_string().starts_with("a webhook's URL"), "{url}: {error}");
    }
}
