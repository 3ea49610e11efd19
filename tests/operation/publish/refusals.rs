//! Rivals, damage, limits and bad input.

use std::ffi::CString;
use std::fs::{self, File};
use std::os::unix::fs::{FileExt, PermissionsExt};

use paceline::Error;
use paceline::params::Store;
use paceline::publish::ElementType::{F32, I64};
use paceline::publish::{PublishError, Publisher};

use super::{LEN, NOW, Scratch, cause, publish, value};
use crate::{alone, fork, names};

#[test]
fn a_second_live_publisher_is_refused_and_harms_nobody() {
    let scratch = Scratch::new();
    let mut first = scratch.publisher(0.0);
    assert_eq!(cause(scratch.builder().tensor("w", [1], F32).build()), PublishError::InUse);
    publish(&mut first, 1.0);
    assert_eq!(value(&scratch.follower()), 1.0);
}

#[test]
fn a_successor_with_another_layout_is_refused_and_the_follower_keeps_its_version() {
    let scratch = Scratch::new();
    let mut follower = (scratch.publisher(1.0), scratch.follower()).1;
    let mut other = scratch.builder().tensor("w", [2], F32).build().unwrap();
    other.publish([("w", &[0.0; 2])]).unwrap();
    let refusal = cause(follower.refresh()).to_string();
    assert!(
        refusal.contains(&format!("shape [2]), and was \"w\" (F32, shape [{LEN}])")),
        "{refusal}"
    );
    assert_eq!(value(&follower), 1.0);
    drop(other);
    let _same = scratch.publisher(2.0);
    assert_eq!((follower.refresh().unwrap(), value(&follower)), (0, 2.0));
}

#[test]
fn one_follower_too_many_is_refused_until_another_leaves() {
    let scratch = Scratch::new();
    let mut publisher = scratch.builder().tensor("w", [LEN], F32).max_followers(2).build().unwrap();
    assert!(matches!(scratch.following().attach(NOW), Err(Error::Timeout { .. })));
    let follow = |version| {
        publish(&mut publisher, version);
        scratch.follower()
    };
    let [first, second] = [0.0, 1.0].map(follow);
    let refusal = cause(scratch.following().attach(NOW));
    assert!(matches!(refusal, PublishError::TooManyFollowers { limit: 2, .. }));
    (2..6).for_each(|version| _ = publish(&mut publisher, version as f32));
    assert_eq!([value(&first), value(&second)], [0.0, 1.0]);
    drop(first);
    assert_eq!(value(&scratch.follower()), 5.0);
}

#[test]
fn damage_to_any_byte_of_the_header_is_named() {
    let scratch = Scratch::new();
    let _publisher = scratch.publisher(0.0);
    let file = File::options().read(true).write(true).open(scratch.file()).unwrap();
    let mut start = vec![0; 9000];
    file.read_exact_at(&mut start, 0).unwrap();
    let list = start.windows(2).position(|it| it == b"[{").unwrap();
    // The header, the slot and the count in the newest word, and the list of tensors.
    for at in (0..32).chain(129..136).chain(list..list + 20) {
        file.write_all_at(&[start[at] ^ 0x82], at as u64).unwrap();
        match cause(scratch.following().attach(NOW)) {
            PublishError::NewerFormat { .. } => assert!((8..12).contains(&at)),
            other => assert!(matches!(other, PublishError::Damaged { .. }), "{at}: {other}"),
        }
        file.write_all_at(&[start[at]], at as u64).unwrap();
    }
    assert_eq!(value(&scratch.follower()), 0.0);
}

#[test]
fn a_damaged_leftover_is_refused_by_followers_and_replaced_by_a_publisher() {
    let scratch = Scratch::new();
    let (publisher, mut start) = (scratch.publisher(0.0), vec![0; 9000]);
    File::open(scratch.file()).unwrap().read_exact_at(&mut start, 0).unwrap();
    let path = scratch.file();
    drop(publisher);
    for leftover in [&start[..], &start[..100], &start[..9], b"some text that is no segment at all"]
    {
        fs::write(&path, leftover).unwrap();
        fs::set_permissions(&path, PermissionsExt::from_mode(0o600)).unwrap();
        assert!(matches!(cause(scratch.following().attach(NOW)), PublishError::Damaged { .. }));
        let _publisher = scratch.publisher(1.0);
        assert_eq!(value(&scratch.follower()), 1.0);
    }

    let (victim, build) =
        (scratch.0.path().join("victim"), || scratch.builder().tensor("w", [1], F32).build());
    fs::write(&victim, "kept").unwrap();
    std::os::unix::fs::symlink(&victim, &path).unwrap();
    assert!(matches!(build(), Err(Error::Io { .. })));
    fs::set_permissions(&victim, PermissionsExt::from_mode(0o666)).unwrap();
    fs::rename(&victim, &path).unwrap();
    assert!(build().unwrap_err().to_string().contains("only this user"));
    assert_eq!(fs::read(&path).unwrap(), b"kept");
}

#[test]
fn bad_input_is_refused_and_publishes_nothing() {
    let scratch = Scratch::new();
    let one = || scratch.builder().tensor("w", [1], F32);
    for builder in [scratch.builder(), one().max_followers(0), one().max_followers(1025)] {
        assert!(matches!(builder.build(), Err(Error::Setting { .. })));
    }
    for name in ["", "a/b", "a\0", &"a".repeat(201)] {
        let builder = Publisher::builder(name).folder(scratch.0.path()).tensor("w", [1], F32);
        assert!(matches!(builder.build(), Err(Error::Setting { .. })));
    }
    assert!(matches!(one().tensor("w", [1], F32).build(), Err(Error::DuplicateName { .. })));
    for shape in [[usize::MAX, 2], [usize::MAX / 64, 1]] {
        assert!(matches!(one().tensor("x", shape, F32).build(), Err(Error::OutOfMemory { .. })));
    }
    assert!(names(&scratch.0).is_empty());

    let mut publisher = one().tensor("n", [0], I64).build().unwrap();
    assert!(matches!(cause(publisher.publish([("w", &[0.0])])), PublishError::Unwritten { .. }));
    assert!(matches!(publisher.publish([("x", &[0.0])]), Err(Error::UnknownTensor { .. })));
    assert!(matches!(publisher.publish([("w", &[0.0; 2])]), Err(Error::Length { .. })));
    assert!(matches!(publisher.publish([("n", &[0.0; 0])]), Err(Error::Setting { .. })));
    assert!(matches!(publisher.publish([("w", &[0.0]); 2]), Err(Error::DuplicateName { .. })));
    let other = Store::builder().tensor("w", [1, 1], [0.0]).build().unwrap().snapshot();
    assert!(publisher.publish_snapshot(&other).unwrap_err().to_string().contains("shape"));
    assert!(matches!(scratch.following().attach(NOW), Err(Error::Timeout { .. })));
}

/// Mounts a `tmpfs` over the scratch folder, in namespaces of this process's own.
fn mount(scratch: &Scratch, options: &std::ffi::CStr) -> bool {
    let (folder, tmpfs) =
        (CString::new(scratch.0.path().to_str().unwrap()).unwrap(), c"tmpfs".as_ptr());
    // SAFETY: each pointer is a string that outlives its call.
    unsafe {
        let maps = [("uid_map", libc::geteuid()), ("gid_map", libc::getegid())];
        let map =
            |(file, id)| fs::write(format!("/proc/self/{file}"), format!("{id} {id} 1")).is_ok();
        libc::unshare(libc::CLONE_NEWUSER | libc::CLONE_NEWNS) == 0
            && fs::write("/proc/self/setgroups", "deny").is_ok()
            && maps.into_iter().all(map)
            && libc::mount(tmpfs, folder.as_ptr(), tmpfs, 0, options.as_ptr().cast()) == 0
    }
}

#[test]
fn full_shared_memory_is_an_error_and_publishing_goes_on_when_there_is_room() {
    let errors = alone(|| {
        let scratch = Scratch::new();
        let is_full = |cause| matches!(cause, PublishError::Full { .. });
        let child = fork(|| {
            if !mount(&scratch, c"size=2600k") {
                return eprintln!("skipped: this system allows no mount namespace");
            }
            assert!(is_full(cause(scratch.builder().tensor("w", [2 << 20], F32).build())));
            assert!(names(&scratch.0).is_empty());

            let store = Store::builder().tensor("w", [LEN], vec![0.0; LEN]).build().unwrap();
            let publication = scratch.builder().start(&store).unwrap();
            let (mut follower, ones) = (scratch.follower(), vec![1.0; LEN]);
            let step = || store.push([("w", &ones)]).and_then(|_| publication.flush());
            step().unwrap();
            assert!(is_full(cause(step())) && is_full(cause(follower.prepare(NOW))));
            assert_eq!(value(&follower), 0.0);
            follower.refresh().unwrap();
            publication.flush().unwrap();
            assert_eq!(follower.refresh().unwrap(), 2);
        });
        child.passes();
    });
    eprint!("{}", errors.unwrap_or_default());
}
