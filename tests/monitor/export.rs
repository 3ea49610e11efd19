//! The Prometheus text, and its server.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::time::Instant;

use super::http::{ask, connect, get, read_answer};
use super::*;

/// Well under the ten seconds that the server allows a client.
const AT_ONCE: Duration = Duration::from_secs(8);

fn series(text: &str) -> Vec<&str> {
    text.lines().filter(|line| !line.starts_with('#')).collect()
}

#[test]
fn the_text_has_types_labels_and_values_and_leaves_out_what_has_none() {
    let time = ManualClock::new();
    let pod = pod(Mode::asynchronous(), 1, &time);
    let rig = Rig::on(&time, Monitor::builder().pod(&pod).label("run", "7"));
    let mut worker = pod.join(0).unwrap();
    let _lease = worker.take().unwrap();
    rig.tick();
    let text = rig.monitor.prometheus();
    for line in [
        "# TYPE paceline_store_pushes_total counter",
        "# TYPE paceline_store_version gauge",
        r#"paceline_store_version{run="7"} 0.0"#,
        r#"paceline_worker_phase_seconds_total{run="7",rank="0",phase="forward"} 1.0"#,
    ] {
        assert_eq!(text.lines().filter(|it| *it == line).count(), 1, "{line} in {text}");
    }
    assert_eq!(text.matches("# TYPE paceline_worker_phase").count(), 1);
    assert!(!text.contains("grad_norm") && !text.contains("NaN"), "{text}");
    assert!(series(&text).iter().all(|line| line.starts_with("paceline_")));
}

#[test]
fn each_custom_metric_is_a_family_whose_name_gives_its_type() {
    let builder = Monitor::builder()
        .custom("unknown", "Not yet", || f64::NAN)
        .custom("tokens_total", "Tokens seen", || 7.0)
        .custom("loss", "The loss", || 0.5);
    let text = Rig::new(builder).monitor.prometheus();
    let expected = "# HELP paceline_tokens_total Tokens seen
# TYPE paceline_tokens_total counter
paceline_tokens_total 7.0
# HELP paceline_loss The loss
# TYPE paceline_loss gauge
paceline_loss 0.5
";
    assert!(text.contains(expected) && !text.contains("unknown"), "{text}");
}

#[test]
fn hostile_names_stay_inside_their_label() {
    let rig = Rig::new(Hostile::new().watched().custom("x", HOSTILE, || 0.0).label("run", HOSTILE));
    let text = rig.monitor.prometheus();
    let escaped = HOSTILE.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    assert!(
        text.contains(&format!("\npaceline_device_up{{run=\"{escaped}\",device=\"{escaped}\"}} 1"))
    );
    assert!(text.contains(&format!("\npaceline_x{{run=\"{escaped}\"}} 0")), "{text}");
    assert!(series(&text).iter().all(|line| line.starts_with("paceline_")), "{text}");

    for name in ["", "9a", "__name__", "a-b", "a\"", "é", "node", "severity", "tensor", "method"] {
        assert!(Monitor::builder().label(name, "").build().is_err(), "{name}");
    }
    assert!(Monitor::builder().label("a", "1").label("a", "2").build().is_err());
}

#[test]
fn the_limit_on_series_spares_small_kinds_and_counts_what_it_leaves_out() {
    let (cluster, _nodes) = cluster(500);
    let text = |limit| {
        let builder = Dial::default().watched("loss").cluster(&cluster).store(&store());
        Rig::new(builder.max_series(limit)).monitor.prometheus()
    };
    let (all, some) = (text(10_000), text(100));
    let (count, shown) = (series(&all).len(), series(&some).len());
    assert!(count > 1500 && (50..=100).contains(&shown), "{count} {shown}");
    assert!(all.ends_with("paceline_monitor_omitted_series 0.0\n"));
    assert!(some.ends_with(&format!("paceline_monitor_omitted_series {}.0\n", count - shown)));
    assert!(some.contains("\npaceline_loss ") && some.contains("active_nodes 500.0"), "{some}");
    assert!(Monitor::builder().max_series(99).build().is_err());
}

#[test]
fn the_server_gives_the_latest_sample_and_refuses_all_else() {
    let store = store();
    let rig = Rig::new(Monitor::builder().store(&store));
    let server = rig.monitor.serve("127.0.0.1:0").unwrap();
    let address = server.address();
    assert_eq!(get(address, "/metrics"), (200, rig.monitor.prometheus()));
    store.push([("w", &[1.0; 2])]).unwrap();
    rig.tick();
    assert!(get(address, "/metrics?a=b").1.contains("\npaceline_store_version 1.0\n"));
    assert_eq!(ask(address, "HEAD /metrics HTTP/1.1\r\n\r\n"), (200, String::new()));
    assert_eq!(get(address, "/").0, 404);
    assert_eq!(ask(address, "POST /metrics HTTP/1.1\r\n\r\n").0, 405);
    assert_eq!(ask(address, "\0\u{1}\r\n\r\n").0, 400);
    assert_eq!(ask(address, &format!("{:a<16384}", "GET /metrics HTTP/1.1\r\nA: ")).0, 431);

    let taken = rig.monitor.serve(address).unwrap_err();
    assert!(taken.to_string().starts_with(&format!("cannot serve metrics on {address}")));
    assert!(matches!(rig.monitor.serve("no port"), Err(Error::Io { .. })));
}

#[test]
fn the_server_alone_keeps_the_monitor_sampling() {
    let store = store();
    let monitor = Monitor::builder().store(&store).interval(SECOND / 100).retention(SECOND);
    let server = monitor.build().unwrap().serve("127.0.0.1:0").unwrap();
    store.push([("w", &[1.0; 2])]).unwrap();
    let pushed = || get(server.address(), "/metrics").1.contains("store_version 1.0");
    http::eventually("a new sample", || pushed().then_some(()));
}

#[test]
fn idle_and_slow_clients_hold_up_neither_others_nor_the_end() {
    // An answer too large for the sockets' buffers.
    let rig = Rig::new(Monitor::builder().custom("x", &"x".repeat(16 << 20), || 0.0));
    let server = rig.monitor.serve("127.0.0.1:0").unwrap();
    let (address, start) = (server.address(), Instant::now());
    let mut idle: Vec<_> = (0..100).map(|_| connect(address)).collect();
    let [mut deaf, mut slow] = [(); 2].map(|()| connect(address));
    deaf.write_all(b"GET /metrics HTTP/1.1\r\n\r\n").unwrap();
    slow.write_all(b"GET /met").unwrap();

    let (status, body) = get(address, "/metrics");
    assert!(status == 200 && body == rig.monitor.prometheus());
    slow.write_all(b"rics HTTP/1.1\r\n\r\n").unwrap();
    assert!(read_answer(slow) == (200, body));
    assert_eq!(idle[0].read(&mut [0]).unwrap(), 0, "the oldest is displaced");

    drop(server);
    assert_eq!(idle[99].read(&mut [0]).unwrap(), 0);
    assert!(start.elapsed() < AT_ONCE);
    http::eventually("the port to be free", || TcpListener::bind(address).ok());
}

#[test]
fn a_target_may_be_a_whole_url() {
    let server = Monitor::builder().store(&store()).build().unwrap().serve("127.0.0.1:0").unwrap();
    let address = server.address();
    for (target, status) in [
        ("http://@/metrics", 200),
        ("HTTP://@/metrics?a=/b", 200),
        ("/metrics?from=http://@/", 200),
        ("http://@", 404),
        ("http://@?/metrics", 404),
        ("http://@/other/metrics", 404),
        ("/http://@/metrics", 404),
    ] {
        let request = format!("GET {target} HTTP/1.1\r\nHost: @\r\n\r\n");
        assert_eq!(ask(address, &request.replace('@', &address.to_string())).0, status, "{target}");
    }
}
