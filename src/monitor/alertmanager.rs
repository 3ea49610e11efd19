//! Posts alerts in version 2 of Alertmanager's API.

use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::{Value, json};

use super::metric::Labels;
use super::reminders::Notification;
use crate::error::{Result, require};

const TIMEOUT_SECONDS: u64 = 5;
/// The most that the status line of an answer may take, and its headers.
const MAX_HEAD_BYTES: usize = 16 << 10;

pub(super) struct Alertmanager {
    endpoint: String,
    labels: Labels,
}

impl Alertmanager {
    pub(super) fn new(url: &str, labels: &Labels) -> Result<Self> {
        require(
            is_valid(url),
            "an Alertmanager's URL",
            url,
            "as in http://host:9093, or with a path",
        )?;
        let endpoint = format!("{}/api/v2/alerts", url.trim_end_matches('/'));
        Ok(Self { endpoint, labels: labels.clone() })
    }

    /// Says whether the alerts were accepted, and logs why if not.
    pub(super) fn post(&self, alerts: &[Notification]) -> bool {
        let body: Value = alerts.iter().map(|alert| self.encode(alert)).collect();
        let answer = minreq::post(&self.endpoint)
            .with_header("Content-Type", "application/json")
            .with_body(body.to_string())
            .with_timeout(TIMEOUT_SECONDS)
            .with_follow_redirects(false)
            .with_max_status_line_length(MAX_HEAD_BYTES)
            .with_max_headers_size(MAX_HEAD_BYTES)
            .send_lazy();
        let problem = match answer {
            Ok(answer) if (200..300).contains(&answer.status_code) => return true,
            Ok(answer) => format!("status {}", answer.status_code),
            Err(error) => error.to_string(),
        };
        let (count, endpoint) = (alerts.len(), &self.endpoint);
        log::warn!(target: "paceline::monitor", "cannot post {count} alerts to {endpoint}: {problem}");
        false
    }

    /// The labels identify an alert, so they hold nothing that changes while it fires.
    fn encode(&self, Notification { alert, fired_at, raised_at, .. }: &Notification) -> Value {
        let mut labels = json!({ "alertname": alert.rule, "severity": alert.severity });
        if !alert.subject.is_empty() {
            labels["subject"] = json!(alert.subject);
        }
        for (name, value) in &self.labels {
            labels[name] = json!(value);
        }
        let annotations =
            json!({ "summary": alert.to_string(), "description": alert.metric.help() });
        let date =
            |time: &SystemTime| humantime::format_rfc3339_nanos(UNIX_EPOCH.max(*time)).to_string();
        let mut encoded =
            json!({ "labels": labels, "annotations": annotations, "startsAt": date(fired_at) });
        if alert.resolved {
            encoded["endsAt"] = json!(date(raised_at));
        }
        encoded
    }
}

/// Whether `url` is plain HTTP with a host, and perhaps a port and a path, and nothing else.
fn is_valid(url: &str) -> bool {
    let Some(rest) = url.strip_prefix("http://") else { return false };
    let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
    let (host, port) = authority.split_once(':').unwrap_or((authority, "80"));
    let made_of = |text: &str, marks: &str| {
        text.chars().all(|it| it.is_ascii_alphanumeric() || marks.contains(it))
    };
    let port_is_valid = made_of(port, "") && port.parse::<u16>().is_ok_and(|port| port > 0);
    !host.is_empty() && made_of(host, "-._") && port_is_valid && made_of(path, "-._~%/")
}
