//! Against the real Prometheus, promtool and Alertmanager, on loopback. `.ci/monitor` installs
//! them, builds the trainer, and runs these tests.

use std::fs::File;
use std::io::Write;
use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::http::{Mailbox, eventually, get};
use super::names::{everything, everything_with_figures};
use super::*;

const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/prometheus");

/// A program in a folder of its own, which is killed when this is dropped.
struct Program {
    child: Child,
    folder: TempDir,
}

impl Program {
    /// Runs `command` beside a `config.yml`, and reads its port from the line with `marker`.
    fn start(command: &mut Command, config: &Value, marker: &str) -> (Self, SocketAddr) {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("config.yml"), config.to_string()).unwrap();
        let log = File::create(folder.path().join("log")).unwrap();
        let child = command.current_dir(&folder).stdout(Stdio::null()).stderr(log).spawn();
        let mut program = Self { child: child.expect("it is installed or built"), folder };
        let port = eventually(marker, || {
            let log = std::fs::read_to_string(program.folder.path().join("log")).unwrap();
            assert!(program.child.try_wait().unwrap().is_none(), "it has ended: {log}");
            let (_, rest) = log.split_once(&format!("{marker}127.0.0.1:"))?;
            rest.split_once(|it: char| !it.is_ascii_digit())?.0.parse().ok()
        });
        (program, SocketAddr::from(([127, 0, 0, 1], port)))
    }

    fn server(name: &str, arguments: &[&str], config: &Value) -> (Self, SocketAddr) {
        let mut command = Command::new(name);
        command.args(["--config.file=config.yml", "--web.listen-address=127.0.0.1:0"]);
        let started = Self::start(command.args(arguments), config, "\"Listening on\" address=");
        eventually(name, || (get(started.1, "/-/ready").0 == 200).then_some(()));
        started
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn promtool(arguments: &[&str], input: &str) {
    let mut command = Command::new("promtool");
    command.args(arguments).current_dir(EXAMPLES).stdin(Stdio::piped());
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

fn api(address: SocketAddr, path: &str) -> Value {
    let (status, body) = get(address, path);
    assert_eq!(status, 200, "{body}");
    serde_json::from_str(&body).unwrap()
}

#[test]
#[ignore = "needs promtool; .ci/monitor runs it"]
fn promtool_accepts_every_metric_and_the_example_rules() {
    let text = everything().prometheus();
    assert_eq!(text.matches("# TYPE").count(), 46, "every metric has a value: {text}");
    promtool(&["check", "metrics"], &text);
    let text = everything_with_figures().prometheus();
    promtool(&["check", "metrics"], &text);
    promtool(&["check", "rules", "alerts.yml"], "");
    promtool(&["test", "rules", "alerts-test.yml"], "");

    let rules = std::fs::read_to_string(format!("{EXAMPLES}/alerts.yml")).unwrap();
    let words = rules.split(|it: char| !it.is_ascii_alphanumeric() && it != '_');
    for name in words.filter(|word| word.starts_with("paceline_")) {
        assert!(text.contains(&format!("# TYPE {name} ")), "the rules use {name}");
    }
}

#[test]
#[ignore = "needs prometheus and the trainer; .ci/monitor runs it"]
fn prometheus_scrapes_a_running_trainer_and_reads_hostile_names_back() {
    let tests = std::env::current_exe().unwrap();
    let mut train = Command::new(tests.ancestors().nth(2).unwrap().join("examples/train"));
    train.args(["--json", "--workers", "1", "--epochs", "100000", "--metrics", "127.0.0.1:0"]);
    let (_trainer, trainer) = Program::start(&mut train, &Value::Null, "serving http://");
    let hostile = everything().serve("127.0.0.1:0").unwrap();
    let job = |name, at| json!({ "job_name": name, "static_configs": [{ "targets": [at] }] });
    let config = json!({
        "global": { "scrape_interval": "1s" },
        "rule_files": [format!("{EXAMPLES}/alerts.yml")],
        "scrape_configs": [job("train", trainer), job("hostile", hostile.address())],
    });
    let (_prometheus, address) =
        Program::server("prometheus", &["--storage.tsdb.path=data"], &config);
    let query = |name: &str, job: &str| {
        let answer = api(address, &format!("/api/v1/query?query=paceline_{name}"));
        answer["data"]["result"].as_array()?.iter().find(|it| it["metric"]["job"] == job).cloned()
    };
    let version = || query("store_version", "train")?["value"][1].as_str()?.parse::<f64>().ok();
    let first = eventually("a scrape", || version().filter(|&it| it > 0.0));
    eventually("a newer version", || version().filter(|&it| it > first));
    assert_eq!(query("worker_phase_seconds_total", "train").unwrap()["metric"]["rank"], "0");
    promtool(&["check", "metrics"], &get(trainer, "/metrics").1);

    let node = eventually("the other scrape", || query("node_up", "hostile"));
    assert_eq!([&node["metric"]["node"], &node["metric"]["run"]], [HOSTILE; 2]);
}

#[test]
#[ignore = "needs prometheus-alertmanager; .ci/monitor runs it"]
fn alertmanager_receives_an_alert_and_its_resolution_and_passes_both_on() {
    let (dial, pager) = (Hostile::new(), Mailbox::new());
    let config = json!({
        "route": { "receiver": "pager", "group_wait": "0s", "group_interval": "1s" },
        "receivers": [{ "name": "pager", "webhook_configs": [{ "url": pager.url() }] }],
    });
    let arguments = ["--cluster.listen-address=", "--storage.path=data"];
    let (_manager, address) = Program::server("prometheus-alertmanager", &arguments, &config);
    assert_eq!(api(address, "/api/v2/status")["cluster"]["status"], "disabled");

    let rule = Rule::above(HOSTILE, Hostile::METRIC, 1.0).severity(Severity::Critical);
    let sink = Sink::alertmanager(format!("http://{address}"));
    let rig = Rig::new(dial.watched().rule(rule).sink(sink));
    let labels = json!({ "alertname": HOSTILE, "severity": "critical", "subject": HOSTILE });
    for (value, active, status) in [(2.0, 1, "firing"), (0.0, 0, "resolved")] {
        dial.set(value);
        rig.news();
        assert_eq!(api(address, "/api/v2/alerts").as_array().unwrap().len(), active);
        let (_, page) = pager.take("200 OK");
        assert_eq!((&page["status"], &page["alerts"][0]["labels"]), (&json!(status), &labels));
        // A reminder makes no second alert.
        rig.time.advance(30 * SECOND);
        rig.news();
        assert_eq!(api(address, "/api/v2/alerts").as_array().unwrap().len(), active);
    }
    assert_eq!(rig.monitor.report().dropped_alerts, 0);
}
