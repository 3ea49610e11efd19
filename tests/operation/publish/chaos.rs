//! A publisher, followers and pushers that are killed and stopped at random.
//!
//! Every push lowers each value of "w" by one, so a whole version holds minus its number throughout.
//! A follower's push does the same to "remote", and has one key.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use paceline::Error;
use paceline::optim::Sgd;
use paceline::params::{Outcome, Store};
use paceline::publish::{Follower, PublishError};

use super::{Scratch, value};
use crate::{Child, HANG, alone, fork, names};

const LEN: usize = 20_000;
const PUBLISHER: usize = 0;
/// The publisher, two followers and two pushers.
const ROLES: [fn(&Scratch, &Tally); 5] = [publish, follow, follow, push, push];

/// What one role has done, over all its lives. Relaxed: they are only counts.
#[derive(Default)]
struct Tally {
    /// Work that needs nobody else: pushes for the publisher, and checked reads for the others.
    alone: AtomicU64,
    /// New versions for a follower, and applied pushes for a pusher.
    together: AtomicU64,
}

/// Leaves the cores to the others now and then.
fn pause(count: &AtomicU64) {
    if count.fetch_add(1, Relaxed).is_multiple_of(8) {
        std::thread::sleep(Duration::from_micros(200));
    }
}

fn publish(scratch: &Scratch, tally: &Tally) {
    let store = Store::builder().tensor("w", [LEN], vec![0.0; LEN]).tensor("remote", [], [0.0]);
    let store = store.optimizer(Sgd::new(1.0)).build().unwrap();
    let _publication = scratch.builder().max_followers(4).start(&store).unwrap();
    let ones = vec![1.0; LEN];
    loop {
        store.push([("w", &ones)]).unwrap();
        let snapshot = store.snapshot();
        let keys = snapshot.ledger().sources().map(|it| snapshot.ledger().floor(it).unwrap());
        assert_eq!(snapshot.get("remote").unwrap(), [-(keys.sum::<u64>() as f32)]);
        pause(&tally.alone);
    }
}

/// Checks the version held, and then the newest. Says whether that is another.
fn read(follower: &mut Follower, tally: &Tally) -> bool {
    let old = (follower.incarnation(), follower.version());
    assert_eq!(value(follower), -(old.1 as f32));
    let new = follower.refresh().map(|version| (follower.incarnation(), version)).unwrap();
    assert!(value(follower) == -(new.1 as f32) && (new.0 != old.0 || new.1 >= old.1));
    pause(&tally.alone);
    new != old
}

fn follow(scratch: &Scratch, tally: &Tally) {
    let mut follower = scratch.follower();
    loop {
        tally.together.fetch_add(read(&mut follower, tally).into(), Relaxed);
    }
}

fn push(scratch: &Scratch, tally: &Tally) {
    let mut follower = scratch.follower();
    let (source, mut number, mut store) = (std::process::id().into(), 0, 0);
    loop {
        read(&mut follower, tally);
        if std::mem::replace(&mut store, follower.incarnation()) != store {
            number = 0;
        }
        let mut send = || {
            let mut push = follower.prepare(HANG)?.keys([(source, number)]);
            let gradient = push.gradient_mut("w")?;
            // Whoever applied it half written would be found out.
            std::hint::black_box(&mut *gradient).fill(1e3);
            std::hint::black_box(&mut *gradient).fill(1.0);
            push.gradients([("remote", &[1.0])]).commit()
        };
        match send().and_then(|first| Ok((first, send()?))) {
            Ok((Outcome::Applied(_), Outcome::Duplicate)) => {
                number += 1;
                tally.together.fetch_add(1, Relaxed);
            }
            Err(Error::Publish { cause: PublishError::Gone, .. }) => {}
            other => panic!("{other:?}"),
        }
    }
}

fn signal(child: &Child, signal: i32) {
    // SAFETY: it takes no pointer, and the child has not been waited for.
    assert_eq!(unsafe { libc::kill(child.0, signal) }, 0);
}

/// Waits until each count has risen twice, so that a whole operation began after this call did.
#[track_caller]
fn advance<'a>(counts: impl Iterator<Item = &'a AtomicU64>) {
    let counts = Vec::from_iter(counts.map(|it| (it, it.load(Relaxed))));
    // Naps are counted, so a machine that is suspended loses only one.
    let mut naps = 0..60_000;
    while let Some(at) = counts.iter().position(|(count, old)| count.load(Relaxed) < old + 2) {
        assert!(naps.next().is_some(), "process {at} of those asked has failed, or waits");
        std::thread::sleep(Duration::from_micros(500));
    }
}

/// Counts that forked children share.
fn tallies() -> &'static [Tally; ROLES.len()] {
    let (access, flags) =
        (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_ANONYMOUS);
    // SAFETY: it is a new page of zeros, which is never unmapped.
    unsafe {
        let page = libc::mmap(std::ptr::null_mut(), 4096, access, flags, -1, 0);
        assert_ne!(page, libc::MAP_FAILED);
        &*page.cast()
    }
}

#[test]
fn any_process_can_be_killed_or_stopped_and_no_read_is_torn() {
    let summary = alone(|| {
        let rounds = std::env::var("CHAOS_ROUNDS").map_or(50, |it| it.parse().unwrap());
        let (scratch, tallies, mut random) =
            (Scratch::new(), tallies(), fastrand::Rng::with_seed(23));
        let start = |role: usize| {
            fork(|| {
                // SAFETY: neither takes a pointer. The child may live long, but not past the test.
                unsafe { (libc::alarm(0), libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL)) };
                ROLES[role](&scratch, &tallies[role]);
            })
        };
        let progress = |role: usize| match role {
            PUBLISHER => &tallies[role].alone,
            _ => &tallies[role].together,
        };
        let mut children: Vec<_> = (0..ROLES.len()).map(start).collect();
        for _ in 0..rounds {
            advance((0..ROLES.len()).map(progress));
            let victim = random.usize(..ROLES.len());
            // Killed again at once, a process dies while it starts.
            for _ in 0..random.u8(0..3) {
                std::thread::sleep(Duration::from_micros(random.u64(..2000)));
                children.remove(victim).kill();
                children.insert(victim, start(victim));
            }
            std::thread::sleep(Duration::from_micros(random.u64(..2000)));
            signal(&children[victim], libc::SIGSTOP);
            match victim {
                PUBLISHER => advance(tallies[1..3].iter().map(|it| &it.alone)),
                _ => advance((0..ROLES.len()).filter(|&role| role != victim).map(progress)),
            }
            signal(&children[victim], libc::SIGCONT);
        }
        advance((0..ROLES.len()).map(progress));
        children.into_iter().for_each(Child::kill);
        assert_eq!(names(&scratch.0).len(), 1);
        let reads: u64 = tallies[1..].iter().map(|it| 2 * it.alone.load(Relaxed)).sum();
        let pushes: u64 = tallies[3..].iter().map(|it| it.together.load(Relaxed)).sum();
        eprintln!("{rounds} rounds, {reads} checked reads, {pushes} pushes from followers");
    });
    eprint!("{}", summary.unwrap_or_default());
}
