//! An operator's calls, and the subcommands that make them.

use paceline::checkpoint::{self, Folder};
use paceline::optim::{AdamW, Optimizer, Sgd};
use paceline::params::Store;
use paceline::pod::{Commit, Pod};
use paceline::shards::Shards;
use paceline_grpc::ErrorKind::*;
use paceline_grpc::{Change, Client, Plan, RuleChange, Server, Steering};

use crate::{assert_refused, connect, eventually, pair, serve, values, worker};

fn steer(server: &Server) -> Steering {
    Client::builder(server.address()).steer().unwrap()
}

fn singles(batches: usize) -> Plan {
    Plan::new(batches).batch_size(1)
}

fn rate(rate: f64) -> RuleChange {
    RuleChange::new().learning_rate(rate)
}

#[test]
fn the_status_has_the_progress_the_mean_loss_and_the_settings() {
    let empty = Server::builder().start().unwrap();
    assert_eq!(steer(&empty).status().unwrap().to_string(), "state: no model yet");
    assert_refused(steer(&empty).configure(&Change::new()), NotInitialized, "no model");

    let (_store, server) = serve(pair().freeze(["b"]), Server::builder());
    let mut client = worker(&server, singles(3).epochs(2));
    for loss in [9.0, 9.0, 9.0, 1.0, 2.0] {
        let lease = client.take().unwrap().unwrap();
        client.update(lease).gradients([("a", &[0.0; 2])]).figure("loss", loss).commit().unwrap();
    }
    let status = steer(&server).status().unwrap();
    assert_eq!((status.epoch, status.stats.figures[0].mean), (1, 1.5));
    assert!(status.groups[0].tensors == ["a"] && status.frozen == ["b"]);
    for line in [
        "state: training, in epoch 2",
        "batches: 5 of 6",
        "mean loss: 1.500000 in the epoch",
        "group of a: SGD without momentum, learning rate 1, weight decay 0; next step at 1",
    ] {
        assert!(status.to_string().contains(line), "{status}");
    }
}

#[test]
fn a_change_touches_only_what_it_names() {
    let rule = AdamW::new(0.5).weight_decay(0.25);
    let tensors = pair().tensor("c", [], [0.0]).tensor("d", [], [0.0]).optimizer(rule);
    let spared = rule.weight_decay(0.0);
    let (store, server) = serve(tensors.group(["b"], spared).freeze(["d"]), Server::builder());
    let rules = || ["a", "b", "c"].map(|name| store.group(name).unwrap().optimizer());
    let at = |rule: AdamW, rate| Optimizer::from(rule).with_learning_rate(rate);
    let mut steering = steer(&server);

    steering.configure(&Change::new().group("c", rate(1.0)).group("*", rate(0.25))).unwrap();
    assert_eq!(rules(), [at(rule, 0.25), at(spared, 0.25), at(rule, 1.0)]);
    let all = rate(0.5).weight_decay(0.125).betas(0.5, 0.75).eps(0.5);
    steering.configure(&Change::new().rule(all)).unwrap();
    let rule = rule.betas(0.5, 0.75).eps(0.5).weight_decay(0.125);
    let expected = [at(rule, 0.5), at(rule.weight_decay(0.0), 0.5), at(rule, 2.0)];
    assert_eq!(rules(), expected);

    let change = Change::new().freeze("*").unfreeze("d").group("d", rate(4.0)).clip_norm(2.0);
    let status = steering.configure(&change).unwrap();
    assert!(status.frozen == ["a", "b", "c"] && status.clip == "joint norm of 2");
    assert_eq!((rules(), store.effective_learning_rate("d").unwrap()), (expected, 4.0));
    steering.configure(&Change::new().clip_norm(f64::INFINITY)).unwrap();
    assert_eq!(store.clip(), None);
}

#[test]
fn a_change_of_which_any_part_is_refused_changes_nothing() {
    let tensors = pair().tensor("mask", [], [f32::INFINITY]).freeze(["mask"]);
    let (_store, server) = serve(tensors, Server::builder());
    let mut steering = steer(&server);
    let before = steering.status().unwrap();
    let good = || Change::new().freeze("a").rule(rate(0.5)).group("b", rate(2.0));
    for (change, kind, words) in [
        (good().group("c*", rate(1.0)), Invalid, "at least one tensor"),
        (good().group("mask", rate(1.0)), Invalid, "only frozen"),
        (good().group("a", rate(-1.0)), Invalid, "-1"),
        (good().group("a", RuleChange::new().momentum(0.9)), Invalid, "family"),
        (good().group("a", RuleChange::new().betas(0.5, 0.5)), Invalid, "betas"),
        (good().clip_norm(f64::NAN), Invalid, "NaN"),
        (good().unfreeze("mask"), NonFinite, "mask"),
    ] {
        assert_refused(steering.configure(&change), kind, words);
        let after = steering.status().unwrap();
        assert_eq!((&after.groups, &after.frozen), (&before.groups, &before.frozen), "{change:?}");
    }
}

#[test]
fn steering_can_have_its_own_token_and_has_its_own_seats() {
    let builder = || Server::builder().token("work").max_clients(1);
    let (_store, shared) = serve(pair(), builder());
    let (_store, apart) = serve(pair(), builder().steering_token("steer"));
    let with = |server: &Server, token| Client::builder(server.address()).retries(0).token(token);
    let _seated = [&shared, &apart].map(|server| with(server, "work").connect().unwrap());

    assert_eq!(with(&shared, "work").steer().unwrap().status().unwrap().stats.clients, 1);
    assert_refused(with(&shared, "steer").steer(), Unauthenticated, "the token is wrong");
    assert_refused(with(&apart, "work").steer(), Unauthenticated, "the steering token is wrong");
    assert_refused(with(&apart, "steer").connect(), Unauthenticated, "the token is wrong");
    let _operators = [0; 8].map(|_| with(&apart, "steer").steer().unwrap());
    assert_refused(with(&apart, "steer").steer(), Busy, "8 operators");
}

#[test]
fn a_stop_lets_the_batch_in_flight_count_and_then_saves() {
    let (folder, store) = (tempfile::tempdir().unwrap(), pair().build().unwrap());
    let pod = Pod::builder(&store, Shards::builder(9)).checkpoints(Folder::new(folder.path()));
    let server = Server::builder().pod(&pod.build().unwrap()).start().unwrap();
    let (mut client, mut steering) = (connect(&server), steer(&server));
    let (lease, early) = (client.take().unwrap().unwrap(), steering.save().unwrap());

    let stopping = std::thread::spawn(move || steering.stop().unwrap().unwrap());
    eventually(|| steer(&server).status().unwrap().stopped);
    assert!(!server.is_stopped() && connect(&server).take().unwrap().is_none());
    assert_eq!(client.commit(lease, [("a", &[1.0; 2])]).unwrap(), Commit::Applied);
    assert!(client.take().unwrap().is_none());
    let saved = |file| values(&checkpoint::load(file).unwrap().build().unwrap(), "a");
    assert_eq!([saved(early), saved(stopping.join().unwrap())], [[0.0; 2], [-1.0; 2]]);
    assert!(server.is_stopped());
}

#[test]
fn a_server_with_no_folder_says_so_and_can_still_export_and_stop() {
    let averaging = Optimizer::from(Sgd::new(1.0)).with_average_decay(Some(0.5));
    let (store, server) = serve(pair().optimizer(averaging), Server::builder());
    let mut steering = steer(&server);
    assert_refused(steering.save(), Invalid, "no folder");
    (0..2).for_each(|_| _ = store.push([("a", &[1.0; 2])]).unwrap());
    let [plain, averaged] = [false, true].map(|it| steering.export(it).unwrap());
    assert_eq!(plain.get("a").unwrap(), [-2.0; 2]);
    assert_eq!(averaged.get("a").unwrap(), store.snapshot().averaged().get("a").unwrap());
    assert_ne!(averaged.get("a").unwrap(), [-2.0; 2]);
    assert_eq!(steering.stop().unwrap(), None);
    assert!(worker(&server, singles(1)).take().unwrap().is_none());

    let (_store, server) = serve(Store::builder().tensor("w", [], [0.0]), Server::builder());
    assert_refused(steer(&server).export(true), Invalid, "no averages");
}

#[test]
#[cfg(unix)]
fn the_subcommands_steer_a_server_and_its_restart_keeps_what_they_set() {
    use paceline::optim::{Clip, Schedule};

    use crate::process::Process;
    use crate::settings::{folder_with_model, newest, optimizers};

    let folder = folder_with_model();
    std::fs::write(folder.path().join("token"), "\u{feff}sesame\r\n").unwrap();
    let flags = "--model model --checkpoint saves --export last --steering-token-file token \
                 --optimizer adamw --learning-rate 0.5 --no-decay-below 2 \
                 --cosine-steps 100 --cosine-floor 0.25 --threads 2";
    let mut server = Process::server(folder.path(), flags);
    let address = server.address();
    let run =
        |words| Process::steer(folder.path(), address, &format!("{words} --token-file token"));
    Process::steer(folder.path(), address, "stop").fail("the steering token is missing");
    run("set").fail("no setting is given");
    run("set --group 'head.* --nesterov'").fail("--nesterov");
    run("set --freeze-matching heads").fail("at least one tensor");

    run("set --group 'head.* --learning-rate 2' --freeze-matching fc.bias --clip-value 3")
        .succeed();
    let told = run("set --learning-rate 0.25 --cosine-steps 50").succeed();
    assert!(told.contains("frozen: fc.bias") && told == run("status").succeed(), "{told}");
    assert!(run("save").succeed().starts_with("saved "));
    let is_as_set = |store: Store| {
        let rule = |rate, decay| Some(Optimizer::from(AdamW::new(rate).weight_decay(decay)));
        let expected = [rule(0.25, 0.01), rule(0.25, 0.0), rule(1.0, 0.01), rule(1.0, 0.0)];
        assert_eq!(optimizers(&store), expected);
        assert_eq!(
            (store.clip(), store.schedule()),
            (Some(Clip::Value(3.0)), Schedule::cosine(50, 0.25))
        );
        assert!(store.snapshot().info("fc.bias").unwrap().is_frozen());
    };
    is_as_set(newest(&folder.path().join("saves")));

    Client::builder(address)
        .connect()
        .unwrap()
        .prepare()
        .assign([("fc.bias", &[1.001])])
        .commit()
        .unwrap();
    run("export half --export-precision bf16").succeed();
    assert!(run("stop").succeed().starts_with("stopped, and saved "));
    server.succeed();
    let bias = |file| {
        values(&checkpoint::load(folder.path().join(file)).unwrap().build().unwrap(), "fc.bias")
    };
    assert_eq!([bias("half"), bias("last")], [[1.0], [1.001]]);

    let mut server = Process::server(folder.path(), flags);
    server.client().push([("fc.weight", &[1.0])]).unwrap();
    server.stop();
    is_as_set(newest(&folder.path().join("saves")));
    Process::server(folder.path(), "--threads 0").fail("threads");
}
