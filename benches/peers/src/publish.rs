//! Versions between processes: what a follower, a publisher and a remote pusher pay.
//!
//! Followers and publishers share nothing but the segment, so threads stand in for processes, except
//! for the remote pusher.

use std::hint::black_box;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::MetadataExt;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use paceline::params::Store;
use paceline::publish::{ElementType, Follower, Publisher};

use crate::Result;
#[cfg(feature = "iceoryx2")]
use crate::measure::beside;
use crate::measure::{quantile, race, repeat, seconds};
use crate::optim::random;
use crate::push::{model, pusher};
#[cfg(feature = "iceoryx2")]
use crate::read::timings;
use crate::report::{Report, Target};

const WAIT: Duration = Duration::from_secs(60);
/// Set to a publisher's name in the process that pushes to it.
const PUSH_TO: &str = "PEERS_PUSH_TO";

fn name(what: &str) -> String {
    format!("peers-{}-{what}", std::process::id())
}

/// A publisher of one tensor, "0", with a first version.
fn publisher(name: &str, len: usize) -> Result<Publisher> {
    let mut publisher = Publisher::builder(name).tensor("0", [len], ElementType::F32).build()?;
    publisher.publish([("0", &random(len))])?;
    Ok(publisher)
}

pub fn take(report: &mut Report) -> Result {
    for (size, len) in [("4K", 1 << 12), ("16M", 1 << 24)] {
        let mut publisher = publisher(&name("take"), len)?;
        let mut follower = Follower::attach(&name("take"), WAIT)?;
        // Each is timed alone, after a publication of its own that changes no tensor.
        let mut times = Vec::new();
        for _ in 0..10_000 {
            publisher.draft()?.commit()?;
            times.push(seconds(|| _ = black_box(follower.refresh())));
        }
        let work = format!("take a new version, {size}, with the clock's two readings");
        report.time(&work, quantile(&mut times, 0.5), "100 ns", 1e-7, Target::Within(1.0));
        let [same] = race([&mut repeat(|| black_box(&mut follower).refresh().unwrap())]);
        report.time(
            &format!("take, nothing changed, {size}"),
            same,
            "100 ns",
            1e-7,
            Target::Within(1.0),
        );
    }
    Ok(())
}

/// The single timings of a follower beside a publisher that writes `len` values without a pause.
#[cfg(feature = "iceoryx2")]
fn our_tail(len: usize, time: Duration) -> Result<Vec<f64>> {
    let (mut publisher, values) = (publisher(&name("tail"), len)?, random(len));
    let mut follower = Follower::attach(&name("tail"), WAIT)?;
    let publish = || _ = publisher.publish([("0", &values)]).unwrap();
    Ok(beside(publish, || timings(time, || follower.refresh().unwrap())))
}

/// The same of iceoryx2. Its subscriber's queue keeps only the newest sample, and it too holds one
/// until there is another.
#[cfg(feature = "iceoryx2")]
fn their_tail(len: usize, time: Duration) -> Result<Vec<f64>> {
    use iceoryx2::prelude::*;

    let name: ServiceName = name(&format!("iceoryx2-{len}")).as_str().try_into()?;
    let open = || -> Result<_> {
        let node = NodeBuilder::new().signal_handling_mode(SignalHandlingMode::Disabled);
        let node = node.create::<ipc::Service>()?;
        let service = node.service_builder(&name).publish_subscribe::<[f32]>();
        let service = service.max_publishers(1).max_subscribers(1).history_size(0);
        let service = service.subscriber_max_buffer_size(1).enable_safe_overflow(true);
        Ok((service.open_or_create()?, node))
    };
    let (service, _node) = open()?;
    let (subscriber, stop) = (service.subscriber_builder().create()?, AtomicBool::new(false));
    // Its single-threaded ports are the faster ones, and cannot move between threads.
    let publish = || -> Result {
        let ((service, _node), values) = (open()?, random(len));
        let publisher = service.publisher_builder().initial_max_slice_len(len).create()?;
        // Relaxed: the flag publishes nothing.
        while !stop.load(Relaxed) {
            publisher.loan_slice_uninit(len)?.write_from_slice(&values).send()?;
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let (publishing, mut held) = (scope.spawn(publish), None);
        // The first sample makes the connection, which is not timed.
        while held.is_none() && !publishing.is_finished() {
            held = subscriber.receive().unwrap();
        }
        let samples = timings(time, || {
            if let Some(newer) = subscriber.receive().unwrap() {
                held = Some(newer);
            }
        });
        stop.store(true, Relaxed);
        publishing.join().unwrap().map(|()| samples)
    })
}

#[cfg(feature = "iceoryx2")]
pub fn tail(report: &mut Report) -> Result {
    for (size, len) in [("4K", 1 << 12), ("1M", 1 << 20)] {
        let (mut ours, mut theirs, time) = (Vec::new(), Vec::new(), Duration::from_millis(500));
        for _ in 0..5 {
            ours.extend(our_tail(len, time)?);
            theirs.extend(their_tail(len, time)?);
        }
        for (label, q, target) in
            [("median", 0.5, Target::None), ("p99.9", 0.999, Target::Ahead(1.0))]
        {
            let work = format!("take beside a nonstop publisher, {size}, {label}");
            let [ours, theirs] = [&mut ours, &mut theirs].map(|samples| quantile(samples, q));
            report.time(&work, ours, "iceoryx2's `receive`", theirs, target);
        }
    }
    Ok(())
}

/// Runs `work` while `count` followers each take the newest version of `name` every 10 ms.
fn followed<T>(name: &str, count: usize, work: impl FnOnce() -> T) -> T {
    // Relaxed: the flag publishes nothing.
    let stop = AtomicBool::new(false);
    std::thread::scope(|scope| {
        for _ in 0..count {
            scope.spawn(|| {
                let mut follower = Follower::attach(name, WAIT).unwrap();
                while !stop.load(Relaxed) {
                    follower.refresh().unwrap();
                    std::thread::sleep(Duration::from_millis(10));
                }
            });
        }
        let result = work();
        stop.store(true, Relaxed);
        result
    })
}

pub fn push(report: &mut Report) -> Result {
    /// The fewest pushes in a row, so that a turn is more than its start and its end.
    const RUN: u64 = 8;
    for (size, len) in [("1M", 1 << 20), ("16M", 1 << 24)] {
        let store = || model(1, len).build();
        let (plain, by_hand, served): (Store, _, _) = (store()?, store()?, store()?);
        let mut publisher = publisher(&name("hand"), len)?;
        let publication = Publisher::builder(name("served")).start(&served)?;
        for followers in [0, 8] {
            let (mut push, mut push_served) = (pusher(&by_hand)?, pusher(&served)?);
            let mut push_plain = repeat(pusher(&plain)?);
            let mut push_and_publish = repeat(|| {
                push();
                publisher.publish_snapshot(&by_hand.snapshot()).unwrap();
            });
            let times = race([
                &mut |count| push_plain(count * RUN),
                &mut |count| followed(&name("hand"), followers, || push_and_publish(count * RUN)),
                // The turn ends once its last version is published.
                &mut |count| {
                    followed(&name("served"), followers, || {
                        seconds(|| {
                            (0..count * RUN).for_each(|_| push_served());
                            publication.flush().unwrap();
                        })
                    })
                },
            ]);
            let [plain, by_hand, served] = times.map(|time| time / RUN as f64);
            for (how, ours) in [("on the pusher's thread", by_hand), ("by a `Publication`", served)]
            {
                let work = format!("a push that is published {how}, {size}, {followers} followers");
                report.time(&work, ours, "a plain push", plain, Target::Within(1.25));
            }
        }
    }
    Ok(())
}

/// Takes turns of pushes, with a copy or without, as lines of its input ask.
fn push_remotely(name: &str, len: usize) -> Result {
    let (mut follower, gradient) = (Follower::attach(name, WAIT)?, random(len));
    for line in std::io::stdin().lines() {
        let line = line?;
        let (copies, count) = line.split_once(' ').ok_or("a line has no count")?;
        let copies: bool = copies.parse()?;
        let mut push = |copies| {
            let mut push = follower.prepare(WAIT).unwrap();
            match copies {
                true => push = push.gradients([("0", &gradient)]),
                false => _ = push.gradient_mut("0").unwrap(),
            }
            push.commit().unwrap()
        };
        // A push with no copy sends what this one leaves in the inbox.
        push(true);
        println!("={}", repeat(|| push(copies))(count.parse()?));
    }
    Ok(())
}

pub fn remote(report: &mut Report) -> Result {
    let len = 1 << 20;
    if let Ok(name) = std::env::var(PUSH_TO) {
        return push_remotely(&name, len);
    }
    let (plain, store) = (model(1, len).build()?, model(1, len).build()?);
    let _publication = Publisher::builder(name("remote")).start(&store)?;
    let mut command = Command::new(std::env::current_exe()?);
    command.arg("follower-push").env(PUSH_TO, name("remote"));
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let output = BufReader::new(child.stdout.take().ok_or("no pipe from the pusher")?);
    let (output, input) = (std::cell::RefCell::new(output), child.stdin.take().ok_or("no pipe")?);
    let turn = |copies: bool, count: u64| {
        writeln!(&input, "{copies} {count}").unwrap();
        let time = |line: std::io::Result<String>| line.ok()?.strip_prefix('=')?.parse().ok();
        (&mut *output.borrow_mut()).lines().find_map(time).expect("the pusher failed")
    };
    let [plain, published, copied, direct] = race([
        &mut repeat(pusher(&plain)?),
        &mut repeat(pusher(&store)?),
        &mut |count| turn(true, count),
        &mut |count| turn(false, count),
    ]);
    drop(input);
    child.wait()?;
    for (how, ours) in [("written in the inbox", direct), ("copied to the inbox", copied)] {
        let work = format!("a push from another process, 1M, {how}");
        report.time(&work, ours, "a local one to that store", published, Target::Within(1.4));
        report.time(&work, ours, "one to a store that is not published", plain, Target::None);
    }
    Ok(())
}

pub fn memory(report: &mut Report) -> Result {
    let (folder, len) = (tempfile::tempdir_in("/dev/shm")?, 1 << 22);
    let builder = Publisher::builder("memory").folder(folder.path());
    let (mut publisher, values) =
        (builder.tensor("0", [len], ElementType::F32).build()?, random(len));
    let mut held = Vec::new();
    for version in 0..100 {
        publisher.publish([("0", &values)])?;
        if version % 30 == 0 {
            held.push(Follower::builder("memory").folder(folder.path()).attach(WAIT)?);
        }
    }
    let file = folder.path().read_dir()?.next().ok_or("there is no segment")??;
    let (ours, versions) = (file.metadata()?.blocks() * 512, (held.len() + 2) * 4 * len);
    let work = "shared memory, 4M, 4 versions held";
    report.bytes(work, ours as f64, "6 versions", versions as f64, Target::Within(1.01));
    Ok(())
}

pub fn python(report: &mut Report) -> Result {
    let mut command = Command::new(std::env::var_os("PEERS_PYTHON").unwrap_or("python3".into()));
    command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/publish.py")).stderr(Stdio::inherit());
    let text = String::from_utf8(command.output()?.stdout)?;
    let times = text.rsplit('=').next().unwrap_or_default().split_whitespace().flat_map(str::parse);
    let [refresh, copy, refresh_and_read, copy_and_read, unchanged] = Vec::from_iter(times)[..]
    else {
        return Err("publish.py failed; it needs the paceline wheel".into());
    };
    let (work, peer) =
        ("`Follower.refresh()`, 16M in 100 tensors", "shared tensors copied under a lock");
    report.time(work, refresh, peer, copy, Target::Ahead(30.0));
    report.time(
        &format!("{work}, and a read of all"),
        refresh_and_read,
        peer,
        copy_and_read,
        Target::None,
    );
    report.time(
        "`Follower.refresh()`, nothing changed",
        unchanged,
        "2 µs",
        2e-6,
        Target::Within(1.0),
    );
    Ok(())
}
