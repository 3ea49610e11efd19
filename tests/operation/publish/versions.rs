//! What a follower reads, and the memory that it takes.

use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use paceline::checkpoint::Precision;
use paceline::clock::ManualClock;
use paceline::optim::{Sgd, State};
use paceline::params::{DataType, Store};
use paceline::publish::ElementType;
use paceline::{Error, Values};

use super::{LEN, NOW, Scratch, publish, value};
use crate::{HANG, Pipe, alone, fork, names};

#[test]
fn a_follower_keeps_its_version_until_it_asks_and_a_clean_end_leaves_nothing() {
    let scratch = Scratch::new();
    let mut publisher = scratch.publisher(0.0);
    assert_eq!(scratch.file().metadata().unwrap().permissions().mode() & 0o777, 0o600);
    drop(scratch.follower());
    let (mut slow, mut quick) = (scratch.follower(), scratch.follower());
    for version in 1..10 {
        assert_eq!(publish(&mut publisher, version as f32), version);
        assert_eq!((quick.refresh().unwrap(), value(&quick)), (version, version as f32));
    }
    assert_eq!((slow.version(), value(&slow)), (0, 0.0));
    drop(publisher);
    assert!(names(&scratch.0).is_empty() && !slow.is_publisher_alive());
    assert_eq!(value(&slow), 0.0);
    assert_eq!((slow.refresh().unwrap(), value(&slow)), (9, 9.0));
}

#[test]
fn a_tensor_that_is_not_written_keeps_its_values_in_every_slot() {
    let (scratch, mut random) = (Scratch::new(), fastrand::Rng::with_seed(1));
    let names = ["a", "b", "c"];
    let add = |builder: paceline::publish::PublisherBuilder, name| {
        builder.tensor(name, [1], ElementType::F32)
    };
    let mut publisher = names.into_iter().fold(scratch.builder(), add).build().unwrap();
    let mut model = [[0.0]; 3];
    publisher.publish(names.iter().zip(&model)).unwrap();
    let mut followers = [(); 3].map(|()| (scratch.follower(), model));
    for round in 1..500 {
        let (mut draft, mut next) = (publisher.draft().unwrap(), model);
        for at in (0..3).filter(|_| random.bool()) {
            next[at] = [round as f32];
            draft.set(names[at], &next[at]).unwrap();
        }
        // The other drafts are dropped.
        if random.u8(..4) > 0 {
            model = draft.commit().map(|_| next).unwrap();
        }
        if round % 50 == 0 {
            publisher.trim();
        }
        let (follower, expected) = &mut followers[random.usize(..3)];
        *expected = follower.refresh().map(|_| model).unwrap();
        for (follower, expected) in &followers {
            assert_eq!(names.map(|name| [follower.get(name).unwrap()[0]]), *expected);
        }
    }
}

#[test]
fn an_older_snapshot_is_not_published_over_a_newer_one() {
    let scratch = Scratch::new();
    let store = Store::builder().tensor("w", [1], [0.0]).optimizer(Sgd::new(1.0)).build().unwrap();
    let older = store.snapshot();
    let mut publisher = scratch.builder().tensors_of(&older).build().unwrap();
    store.push([("w", &[1.0])]).unwrap();
    assert_eq!(publisher.publish_snapshot(&store.snapshot()).unwrap(), 1);
    assert_eq!(publisher.publish_snapshot(&older).unwrap(), 1);
    assert_eq!(scratch.follower().get("w").unwrap(), [-1.0]);
}

#[test]
fn a_step_in_place_writes_its_copy_into_a_draft() {
    let scratch = Scratch::new();
    let builder = scratch.builder().tensor("w", [2], ElementType::Bf16);
    let mut publisher = builder.tensor("steps", [], ElementType::I64).build().unwrap();
    let (mut state, mut weights) = (State::new(Sgd::new(1.0), 2).unwrap(), [2.0, 4.0]);
    let mut draft = publisher.draft().unwrap();
    state.step_and_copy(&mut weights, &[1.0, 1.0], draft.values_mut("w").unwrap()).unwrap();
    draft.bytes_mut("steps").unwrap().copy_from_slice(&1i64.to_le_bytes());
    draft.commit().unwrap();
    let mut follower = scratch.follower();
    assert!(matches!(follower.values("w"), Ok(Values::Bf16([0x3F80, 0x4040]))));
    assert_eq!(follower.tensor_bytes("steps").unwrap(), 1i64.to_le_bytes());
    assert!(follower.get("w").unwrap_err().to_string().contains("Bf16"));

    publisher.publish([("w", Values::F16(&[0x4000, 0xBC00]))]).unwrap();
    follower.refresh().unwrap();
    assert!(matches!(follower.values("w"), Ok(Values::Bf16([0x4000, 0xBF80]))));
}

#[test]
fn a_store_is_published_through_pushes_restores_and_added_tensors() {
    let scratch = Scratch::new();
    let store = Store::builder().tensor("w", [1], [1.0]).optimizer(Sgd::new(1.0));
    let store = store.tensor_bytes("count", [1], DataType::U8, &[7]).build().unwrap();
    let (first, builder) = (store.to_builder(), scratch.builder().precision(Precision::Bf16));
    let publication = builder.start(&store).unwrap();
    let mut follower = scratch.follower();
    assert!(matches!(follower.wait_newer(NOW), Err(Error::Timeout { .. })));
    store.push([("w", &[-1.0])]).unwrap();
    assert_eq!(follower.wait_newer(HANG).unwrap(), 1);
    assert!(matches!(follower.values("w"), Ok(Values::Bf16([0x4000]))));
    assert_eq!(follower.tensor_bytes("count").unwrap(), [7]);

    store.restore(first).unwrap();
    assert_eq!(follower.wait_newer(HANG).unwrap(), 0);
    assert_eq!(follower.incarnation(), store.snapshot().incarnation());
    assert!(matches!(follower.values("w"), Ok(Values::Bf16([0x3F80]))));

    store.add_tensors(Store::builder().tensor("late", [1], [0.0])).unwrap();
    publication.flush().unwrap();
    assert_eq!((follower.refresh().unwrap(), follower.tensors().len()), (1, 2));
    store.push([("w", &[-1.0])]).unwrap();
    drop(publication);
    assert_eq!(follower.refresh().unwrap(), 2);
}

#[test]
fn memory_is_the_versions_held_and_two_more() {
    let (scratch, time) = (Scratch::new(), ManualClock::new());
    let builder = scratch.builder().clock(time.clock()).tensor("w", [LEN], ElementType::F32);
    let mut publisher = builder.build().unwrap();
    let mut held = Vec::new();
    for count in 1..=4 {
        publish(&mut publisher, 0.0);
        held.push([scratch.follower(), scratch.follower()]);
        (0..5).for_each(|_| _ = publish(&mut publisher, 0.0));
        assert_eq!(scratch.mebibytes(), count + 2);
    }
    held.truncate(1);
    for _ in 0..3 {
        time.advance(Duration::from_secs(1));
        (0..3).for_each(|_| _ = publish(&mut publisher, 0.0));
    }
    assert_eq!(scratch.mebibytes(), 3);
}

#[test]
fn a_write_to_copy_on_write_memory_stays_private_and_goes_with_its_version() {
    let scratch = Scratch::new();
    let mut publisher = scratch.publisher(0.0);
    let mut writer = scratch.following().copy_on_write(true).attach(HANG).unwrap();
    let mut reader = scratch.follower();
    let (memory, offset) = (writer.memory().unwrap(), writer.tensors()[0].offset());
    let first = memory.as_ptr().wrapping_add(offset).cast::<f32>();
    for life in 1..6 {
        // SAFETY: the memory is copy-on-write, and nothing borrows it.
        unsafe { first.write(-1.0) };
        assert_eq!((writer.get("w").unwrap()[0], value(&reader)), (-1.0, life as f32 - 1.0));
        if life == 3 {
            drop(publisher);
            publisher = scratch.publisher(0.0);
        }
        publish(&mut publisher, life as f32);
        assert_eq!(writer.refresh().unwrap(), reader.refresh().unwrap());
        assert_eq!(value(&writer), life as f32);
    }
    drop((writer, reader));
    (0..3).for_each(|_| _ = publish(&mut publisher, 0.0));
    // SAFETY: `memory` keeps it mapped.
    assert_eq!(unsafe { first.add(LEN - 1).read() }, 5.0);
}

#[test]
fn taking_a_version_makes_no_system_call() {
    alone(|| {
        let (scratch, published, taken) = (Scratch::new(), Pipe::new(), Pipe::new());
        let mut publisher = scratch.publisher(0.0);
        let child = fork(|| {
            let mut follower = scratch.follower();
            // SAFETY: it takes no pointer. Any call but read, write and exit now kills.
            let strict = unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_STRICT) };
            if strict != 0 {
                eprintln!("this sandbox has a filter of its own, so calls go unchecked");
            }
            while (&taken.1).write_all(&(value(&follower) as u64).to_le_bytes()).is_ok()
                && follower.version() < 5
            {
                (&published.0).read_exact(&mut [0; 8]).unwrap();
                follower.refresh().unwrap();
            }
            // SAFETY: it ends the child's only thread.
            unsafe { libc::syscall(libc::SYS_exit, 0) };
        });
        for version in 0..=5 {
            assert_eq!(taken.receive(), version);
            published.send(publish(&mut publisher, version as f32 + 1.0));
        }
        child.passes();
    });
}
