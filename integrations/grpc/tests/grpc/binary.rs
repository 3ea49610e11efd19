//! `paceline-server`: its flags, its checkpoints and its signals.

use std::fs;
use std::io::Write;
use std::net::TcpStream;
use std::path::Path;

use paceline::checkpoint;
use paceline::optim::{Adagrad, Adam, AdamW, Clip, Schedule, Sgd};
use paceline::params::StoreBuilder;
use paceline_grpc::Client;
use paceline_grpc::ErrorKind::*;

use crate::process::Process;
use crate::proxy::Proxy;
use crate::raw::{Raw, assert_status, chunk, floats, header};
use crate::{MEBI, assert_refused, eventually, listing, pair, values, with_big};

pub fn checkpoints(folder: &Path) -> Vec<String> {
    let names = fs::read_dir(folder.join("saves")).unwrap().map(|it| it.unwrap().file_name());
    let mut names: Vec<_> = names.filter_map(|it| it.into_string().ok()).collect();
    names.retain(|name| name.starts_with("checkpoint-") && name.ends_with(".safetensors"));
    names.sort();
    names
}

#[test]
fn the_training_flags_give_the_bits_of_a_local_store() {
    let folder = tempfile::tempdir().unwrap();
    let model = || paceline::params::Store::builder().tensor("a", [2], [1.0, -2.0]);
    checkpoint::export(&model().build().unwrap().snapshot(), folder.path().join("model")).unwrap();
    let rule = |name: &str, rest: &str| format!("--optimizer {name} --learning-rate 0.1 {rest}");
    let sgd = Sgd::new(0.1).momentum(0.5).nesterov(true).weight_decay(0.2);
    let cases: [(String, StoreBuilder); 7] = [
        (String::new(), model()),
        (rule("sgd", "--momentum 0.5 --nesterov --weight-decay 0.2"), model().optimizer(sgd)),
        (
            rule("adam", "--betas 0.5 0.6 --eps 0.1 --weight-decay 0.2"),
            model().optimizer(Adam::new(0.1).betas(0.5, 0.6).eps(0.1).weight_decay(0.2)),
        ),
        (
            rule("adamw", "--betas 0.5 0.6 --eps 0.1 --weight-decay 0.2"),
            model().optimizer(AdamW::new(0.1).betas(0.5, 0.6).eps(0.1).weight_decay(0.2)),
        ),
        (
            rule("adagrad", "--eps 0.1 --weight-decay 0.2"),
            model().optimizer(Adagrad::new(0.1).eps(0.1).weight_decay(0.2)),
        ),
        (
            "--clip-norm 1 --cosine-steps 3 --cosine-floor 0.5 --warmup-steps 2".into(),
            model().clip(Clip::GlobalNorm(1.0)).schedule(Schedule::cosine(3, 0.5).warmup(2)),
        ),
        (
            "--clip-value 1 --warmup-steps 9".into(),
            model().clip(Clip::Value(1.0)).schedule(Schedule::constant().warmup(9)),
        ),
    ];
    for (flags, local) in cases {
        let mut server = Process::server(folder.path(), &format!("--model model {flags}"));
        let (mut client, local) = (server.client(), local.build().unwrap());
        for gradient in [[3.0, 0.5], [-1.0, 2.0], [0.1, 0.2], [4.0, 4.0]] {
            client.push([("a", &gradient)]).unwrap();
            local.push([("a", &gradient)]).unwrap();
        }
        assert_eq!(client.pull().unwrap().get("a").unwrap(), values(&local, "a"), "{flags}");
    }
    let mut server = Process::server(folder.path(), "--model model --freeze a");
    assert_refused(server.client().push([("a", &[0.0; 2])]), Invalid, "frozen");
}

#[test]
fn a_bad_flag_ends_the_start_with_its_cause() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("file"), "not a model").unwrap();
    for (flags, words) in [
        ("--optimizer adam --learning-rate 1 --momentum 0.9", "--momentum is not for adam"),
        ("--optimizer adam --learning-rate 1 --betas 1 1", "betas"),
        ("--learning-rate 1", "--optimizer"),
        ("--linear-steps 5 --decay-steps 4 --warmup-steps 2", "must cover"),
        ("--group 'a --rate 1'", "unexpected argument '--rate'"),
        ("--group 'a --learning-rate=-1'", "rate"),
        ("--group 'a --betas 0.5 0.5'", "betas"),
        ("--group 'a --optimizer adam --learning-rate 1 --momentum 1'", "is not for adam"),
        ("--new-stage", "--model"),
        ("--export absent/model", "absent"),
        ("--export out --export-like absent", "absent"),
        ("--mode-size 2", "not for async"),
        ("--mode quorum --mode-size 0", "quorum"),
        ("--model absent", "absent"),
        ("--model file", "file"),
        ("--checkpoint file", "file"),
        ("--checkpoint saves --checkpoint-keep 0", "keep"),
        ("--token-file absent", "cannot read absent"),
        ("--max-bytes-in-flight 1TB", "expected bytes"),
        ("--idle-timeout NaN", "expected seconds"),
    ] {
        Process::server(folder.path(), flags).fail(words);
    }
}

#[test]
fn the_limit_flags_reach_the_server() {
    let folder = tempfile::tempdir().unwrap();
    checkpoint::save(&with_big(2 * MEBI).build().unwrap(), folder.path().join("model")).unwrap();
    let flags = "--model model --max-clients 1 --max-pushes 1 --max-bytes-in-flight 1024KiB";
    let mut server = Process::server(folder.path(), &format!("{flags} --idle-timeout 3"));
    let address = server.address();
    let mut raw = Raw::connect(address);
    assert_status(raw.push(vec![header([floats("big", 2 * MEBI)], 0)]), "too-large", "1048576");
    assert_refused(Client::builder(address).retries(0).connect(), Busy, "1 clients");

    let open = [0; 2].map(|_| raw.begin_push(header([floats("a", 2)], 0)));
    let mut ends = open.map(|(_sender, call)| (raw.runtime.block_on(call).unwrap(), _sender));
    ends.sort_by_key(|(end, _)| end.as_ref().unwrap_err().code() as i32);
    let [(first, _), (second, _)] = ends;
    assert_status(first, "timeout", "idle for 3s");
    assert_status(second, "busy", "1 concurrent pushes");
}

#[cfg(unix)]
#[test]
fn sigterm_lets_a_push_end_and_saves_it_and_a_restart_goes_on_from_there() {
    let folder = tempfile::tempdir().unwrap();
    let flags = "--checkpoint saves --optimizer sgd --learning-rate 1 --momentum 0.5";
    let mut server = Process::server(folder.path(), flags);
    let address = server.address();
    let mut idle = Client::builder(address).connect().unwrap();
    idle.initialize(&pair().build().unwrap().snapshot()).unwrap();
    idle.push([("a", &[1.0; 2])]).unwrap();

    let raw = Raw::connect(address);
    let (sender, call) = raw.begin_push(header([floats("b", 2)], 4));
    eventually(|| idle.stats().unwrap().received_bytes == 28);
    server.signal("TERM");
    sender.blocking_send(chunk(4)).unwrap();
    drop(sender);
    assert_eq!(raw.runtime.block_on(call).unwrap().unwrap().receipt.unwrap().version, 2);
    assert!(server.succeed().contains("saved saves/checkpoint-00000002"));

    // The rule and its velocity come from the checkpoint, which also overrules the model.
    let mut server = Process::server(folder.path(), "--checkpoint saves --model absent");
    let mut client = server.client();
    assert_eq!(client.push([("a", &[1.0; 2])]).unwrap().receipt().unwrap().version(), 3);
    assert_eq!(client.pull().unwrap().get("a").unwrap(), [-2.5; 2]);
    server.signal("INT");
    assert!(server.succeed().contains("saved saves/checkpoint-00000003"));
}

#[test]
fn after_a_crash_clients_notice_the_older_checkpoint() {
    let folder = tempfile::tempdir().unwrap();
    let flags = "--checkpoint saves --optimizer sgd --learning-rate 1";
    let mut server = Process::server(folder.path(), flags);
    let proxy = Proxy::to(server.address());
    let mut client = Client::builder(proxy.address).connect().unwrap();
    client.initialize(&pair().build().unwrap().snapshot()).unwrap();
    client.push([("a", &[1.0; 2])]).unwrap();
    assert_eq!(client.pull().unwrap().version(), 1);

    drop(server);
    let mut restarted = Process::server(folder.path(), flags);
    proxy.redirect(restarted.address());
    Client::builder(proxy.address).connect().unwrap().push([("b", &[1.0; 2])]).unwrap();
    assert_refused(client.push([("a", &[1.0; 2])]), Incarnation, "");
    let weights = client.pull().unwrap();
    assert_eq!((weights.version(), weights.get("a").unwrap()), (1, &[0.0; 2][..]));
    client.push([("a", &[1.0; 2])]).unwrap();
}

#[test]
fn checkpoints_are_saved_in_the_background_and_pruned() {
    let folder = tempfile::tempdir().unwrap();
    let flags = "--checkpoint saves --checkpoint-every-seconds 0.05 --checkpoint-keep 1";
    let mut server = Process::server(folder.path(), flags);
    let mut client = server.client();
    client.initialize(&pair().build().unwrap().snapshot()).unwrap();
    eventually(|| {
        client.push([("a", &[1.0; 2])]).unwrap();
        matches!(&checkpoints(folder.path())[..], [one] if **one > *"checkpoint-00000004")
    });
}

#[test]
fn the_metrics_page_has_the_servers_counts_and_then_the_stores() {
    let folder = tempfile::tempdir().unwrap();
    let mut server = Process::server(folder.path(), "--metrics 127.0.0.1:0");
    let address = server.read("metrics on http://").replace("/metrics", "");
    let page = || {
        let mut socket = TcpStream::connect(&address)?;
        socket
            .write_all(b"GET /metrics HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")?;
        std::io::read_to_string(socket)
    };
    let shows = |name: &str, value: f64| {
        let page = page().unwrap_or_default();
        let lines = page.lines().filter(|line| line.contains(name));
        lines.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok()).eq([value])
    };
    let mut client = server.client();
    eventually(|| shows("server_clients", 1.0));
    client.initialize(&pair().build().unwrap().snapshot()).unwrap();
    (0..3).for_each(|_| _ = client.push([("a", &[1.0; 2])]).unwrap());
    eventually(|| shows("server_received_bytes_total", 40.0) && shows("store_version", 3.0));

    let mut own = listing::series(page().unwrap().split_once("\r\n\r\n").unwrap().1, "");
    own.retain(|line| line.starts_with("paceline_server_"));
    listing::check("../../api/text/server-metrics.txt", own);
}
