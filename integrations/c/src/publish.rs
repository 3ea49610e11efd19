//! Whole versions for other processes. These calls need Linux.

use std::ffi::{c_char, c_void};
use std::time::Duration;

use paceline::Values;
use paceline::publish::{ElementType, Follower, Publication, Publisher, PublisherBuilder};

use crate::pointer::{In, InOut, Out, Owned};
use crate::status::{Failure, PacelineStatus, Result, guard};
use crate::store::PacelineStore;
use crate::values::{self, PACELINE_BF16, PACELINE_F16, PACELINE_F32, PacelinePrecision};

/// Publishes versions of arrays that you own under a name, for one thread at a time.
pub struct PacelinePublisher(Publisher);

/// The threads that publish a store and apply its followers' pushes. Any threads may use it at once.
pub struct PacelinePublication(Publication);

/// One whole version from another process. Any threads may read it at once. Pointers into it are
/// valid until it is refreshed, waits or is freed.
pub struct PacelineFollower(Follower);

fn builder(
    name: In<c_char>,
    precision: PacelinePrecision,
    max_followers: usize,
) -> Result<PublisherBuilder> {
    let builder = Publisher::builder(name.text("name")?).max_followers(max_followers);
    Ok(builder.precision(values::precision(precision)?))
}

fn timeout(seconds: f64) -> Result<Duration> {
    let refuse = |_| Failure::argument("timeout_seconds", seconds, "a finite time of at least 0");
    Duration::try_from_secs_f64(seconds).map_err(refuse)
}

/// Pairs each of `tensors` names with its array.
///
/// # Safety
///
/// `tensors` must be the length of the three lists, and `precision` and `lens` those of the arrays.
unsafe fn named<'a>(
    names: In<'a, In<'a, c_char>>,
    precision: PacelinePrecision,
    arrays: In<'a, In<'a, c_void>>,
    lens: In<usize>,
    tensors: usize,
) -> Result<Vec<(&'a str, Values<'a>)>> {
    // SAFETY: by this function's contract.
    unsafe {
        let (names, lens) = (names.slice(tensors, "names")?, lens.slice(tensors, "lens")?);
        let arrays = arrays.slice(tensors, "values")?;
        let pair = |at: usize| {
            Ok((
                names[at].text("a name")?,
                values::read(precision, arrays[at], lens[at], "an array")?,
            ))
        };
        (0..tensors).map(pair).collect()
    }
}

/// Takes `name` for `tensors` tensors, to be published in `precision` to at most `max_followers`.
/// `names`, `shapes` and `dimensions` have an entry for each. Followers wait for its first version.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_publisher_new(
    name: In<c_char>,
    precision: PacelinePrecision,
    max_followers: usize,
    names: In<In<c_char>>,
    shapes: In<In<usize>>,
    dimensions: In<usize>,
    tensors: usize,
    publisher: Out<*mut PacelinePublisher>,
) -> PacelineStatus {
    guard(|| {
        publisher.make("publisher", || {
            let mut builder = builder(name, precision, max_followers)?;
            // SAFETY: `tensors` is the length of all three.
            let (names, shapes, dimensions) = unsafe {
                (
                    names.slice(tensors, "names")?,
                    shapes.slice(tensors, "shapes")?,
                    dimensions.slice(tensors, "dimensions")?,
                )
            };
            for at in 0..tensors {
                // SAFETY: `dimensions` has the length of each shape.
                let shape = unsafe { shapes[at].slice(dimensions[at], "a shape") }?;
                builder = builder.tensor(names[at].text("a name")?, shape, ElementType::F32);
            }
            Ok(PacelinePublisher(builder.build()?))
        })
    })
}

/// Publishes a copy of `tensors` arrays of `precision` as one version. A tensor that is not named
/// keeps its values. `version`, which may be null, gets its number: 0 at first.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_publisher_publish(
    mut publisher: InOut<PacelinePublisher>,
    names: In<In<c_char>>,
    precision: PacelinePrecision,
    values: In<In<c_void>>,
    lens: In<usize>,
    tensors: usize,
    version: Out<u64>,
) -> PacelineStatus {
    guard(|| {
        let (publisher, version) = (publisher.get("publisher")?, version.optional("version")?);
        // SAFETY: `tensors` is the length of the lists, and `precision` and `lens` are of `values`.
        version
            .set(publisher.0.publish(unsafe { named(names, precision, values, lens, tensors) }?)?);
        Ok(())
    })
}

/// Frees a publisher and its name. Followers keep the versions that they hold.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_publisher_free(publisher: Owned<PacelinePublisher>) {
    publisher.free();
}

/// Publishes `store` under `name`, in `precision` and to at most `max_followers`, now and after each
/// change.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_publication_new(
    store: In<PacelineStore>,
    name: In<c_char>,
    precision: PacelinePrecision,
    max_followers: usize,
    publication: Out<*mut PacelinePublication>,
) -> PacelineStatus {
    guard(|| {
        publication.make("publication", || {
            let store = &store.get("store")?.0;
            Ok(PacelinePublication(builder(name, precision, max_followers)?.start(store)?))
        })
    })
}

/// Returns once followers can take the store's present version, or says why they cannot.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_publication_flush(
    publication: In<PacelinePublication>,
) -> PacelineStatus {
    guard(|| Ok(publication.get("publication")?.0.flush()?))
}

/// Publishes the last version, stops the threads and frees the name.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_publication_free(publication: Owned<PacelinePublication>) {
    publication.free();
}

/// Waits up to `timeout_seconds` for a live publisher named `name`, and takes its newest version.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_follower_new(
    name: In<c_char>,
    timeout_seconds: f64,
    follower: Out<*mut PacelineFollower>,
) -> PacelineStatus {
    guard(|| {
        follower.make("follower", || {
            Ok(PacelineFollower(Follower::attach(name.text("name")?, timeout(timeout_seconds)?)?))
        })
    })
}

/// Takes the newest version, of the publisher or of its successor, and never waits. `version`, which
/// may be null, gets its number.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_follower_refresh(
    mut follower: InOut<PacelineFollower>,
    version: Out<u64>,
) -> PacelineStatus {
    guard(|| {
        version.optional("version")?.set(follower.get("follower")?.0.refresh()?);
        Ok(())
    })
}

/// As `paceline_follower_refresh`, but sleeps until there is another version than the one held.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_follower_wait_newer(
    mut follower: InOut<PacelineFollower>,
    timeout_seconds: f64,
    version: Out<u64>,
) -> PacelineStatus {
    guard(|| {
        let (follower, version) = (follower.get("follower")?, version.optional("version")?);
        version.set(follower.0.wait_newer(timeout(timeout_seconds)?)?);
        Ok(())
    })
}

/// Gives 1 if the publisher of the version held still lives, or else 0.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_follower_is_publisher_alive(
    follower: In<PacelineFollower>,
    alive: Out<i32>,
) -> PacelineStatus {
    guard(|| {
        alive.required("alive")?.set(follower.get("follower")?.0.is_publisher_alive().into());
        Ok(())
    })
}

/// Points to a tensor's values, which must not be written, and gives their precision. `len` may be
/// null.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_follower_get(
    follower: In<PacelineFollower>,
    name: In<c_char>,
    precision: Out<PacelinePrecision>,
    values: Out<*const c_void>,
    len: Out<usize>,
) -> PacelineStatus {
    guard(|| {
        let (precision, values) = (precision.required("precision")?, values.required("values")?);
        let len = len.optional("len")?;
        let found = match follower.get("follower")?.0.values(name.text("name")?)? {
            Values::F32(it) => (PACELINE_F32, it.as_ptr().cast(), it.len()),
            Values::Bf16(it) => (PACELINE_BF16, it.as_ptr().cast(), it.len()),
            Values::F16(it) => (PACELINE_F16, it.as_ptr().cast(), it.len()),
            _ => unreachable!("a segment has no other kind"),
        };
        precision.set(found.0);
        values.set(found.1);
        len.set(found.2);
        Ok(())
    })
}

/// As `paceline_store_push`, to the published store. `keys` has `key_count` pairs of a source and a
/// number, one after the other. `version`, which may be null, gets the new version, or 0 for a
/// duplicate. After `PACELINE_ERROR_TIMEOUT` or `PACELINE_ERROR_GONE` the push may have been
/// applied, and sending it again is safe if it has keys.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_follower_push(
    mut follower: InOut<PacelineFollower>,
    names: In<In<c_char>>,
    precision: PacelinePrecision,
    gradients: In<In<c_void>>,
    lens: In<usize>,
    tensors: usize,
    keys: In<u64>,
    key_count: usize,
    timeout_seconds: f64,
    version: Out<u64>,
) -> PacelineStatus {
    guard(|| {
        let (follower, version) = (follower.get("follower")?, version.optional("version")?);
        // SAFETY: `tensors` is the length of the lists, `precision` and `lens` are of `gradients`,
        // and `keys` has two values for each key.
        let (gradients, keys) = unsafe {
            (
                named(names, precision, gradients, lens, tensors)?,
                keys.slice(key_count.saturating_mul(2), "keys")?,
            )
        };
        let push = follower.0.prepare(timeout(timeout_seconds)?)?.gradients(gradients);
        let outcome = push.keys(keys.chunks_exact(2).map(|key| (key[0], key[1]))).commit()?;
        version.set(outcome.receipt().map_or(0, |receipt| receipt.version()));
        Ok(())
    })
}

/// Frees a follower, and with it its hold on a version.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_follower_free(follower: Owned<PacelineFollower>) {
    follower.free();
}
