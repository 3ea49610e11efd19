//! Files that are damaged, hostile, or something else altogether.

use paceline::Error;
use paceline::checkpoint::{self, Checkpoint, CheckpointError};
use paceline::ledger::Ledger;
use paceline::optim::{Adagrad, Adam, State};

use crate::allocations::largest_block;
use crate::{Scratch, file, parts, resealed, trained};

/// Loads a small file, which must take no large allocation whatever it claims.
fn load(scratch: &Scratch, bytes: &[u8]) -> paceline::Result<Checkpoint<'static>> {
    let path = scratch.write("file", bytes);
    let mut loaded = None;
    let largest = largest_block(|| loaded = Some(Checkpoint::load(path)));
    assert!(largest <= 1 << 20, "a block of {largest} bytes");
    loaded.unwrap()
}

/// The bytes of a checkpoint with every section, and of an export.
fn ours(scratch: &Scratch) -> [Vec<u8>; 2] {
    let (store, state) = (trained(4), State::new(Adam::new(0.1), 2).unwrap());
    let all = Checkpoint::new().store(&store).state("s", &state).ledger("l", &Ledger::new());
    let all = all.embedding("e", &crate::embedding::trained(Adagrad::new(0.5), 2));
    all.metadata("key", "value").save(scratch.path("saved")).unwrap();
    checkpoint::export(&store.snapshot(), scratch.path("exported")).unwrap();
    ["saved", "exported"].map(|name| std::fs::read(scratch.path(name)).unwrap())
}

#[test]
fn each_kind_of_bad_file_gets_an_error_that_names_the_cause() {
    let entry = |name: &str, shape: &str, offsets: &str| {
        format!(r#""{name}":{{"dtype":"F32","shape":{shape},"data_offsets":{offsets}}}"#)
    };
    let one = |shape: &str, offsets: &str, data: &[u8]| {
        file(&format!("{{{}}}", entry("w", shape, offsets)), data)
    };
    let two = |name, offsets| {
        file(&format!("{{{},{}}}", entry("w", "[]", "[0,4]"), entry(name, "[]", offsets)), &[0; 8])
    };
    let scratch = Scratch::new();
    for (bytes, complaint) in [
        (
            one("[2,2]", "[0,4]", &[0; 4]),
            r#"tensor "w" is F32 [2, 2], which does not fill bytes 0 to 4"#,
        ),
        (one("[4294967296,4294967296]", "[0,0]", &[]), "does not fill"),
        (one("[1]", "[4,0]", &[0; 4]), "does not fill"),
        (one("[-1]", "[0,4]", &[0; 4]), r#""w": invalid value"#),
        (one("[1000000000000]", "[0,4000000000000]", &[0; 4]), "cut short"),
        (one("[1]", "[0,4]", &[0; 3]), "cut short"),
        (one("[1]", "[0,4]", &[0; 5]), "goes on past"),
        (one(&format!("{:?}", [1; 65]), "[0,4]", &[0; 4]), "more than 64 dimensions"),
        (two("w", "[4,8]"), r#""w" is named twice"#),
        (two("v", "[2,6]"), "invalid offset for tensor `v`"),
        (file("[]", &[]), "expected an object of tensors"),
        (file(&format!(r#"{{"w":{{"x":{}"#, "[".repeat(100_000)), &[]), "header is invalid"),
        ([&(1u64 << 60).to_le_bytes()[..], b"{}"].concat(), "more than 100000000 bytes of header"),
        ([&99_000_000u64.to_le_bytes()[..], b"{}"].concat(), "cut short"),
        (vec![], "it is empty"),
        (vec![2, 0, 0], "shorter than any header"),
        (
            b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n".to_vec(),
            "Git LFS pointer",
        ),
        (b"PK\x03\x04\0\0\x08\x08\0\0".to_vec(), "PyTorch .bin"),
        (b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20".to_vec(), "PyTorch .bin"),
        (b"<!DOCTYPE html>\n".to_vec(), "web page"),
        (b"{\n  \"architectures\": []\n}".to_vec(), "it is text"),
    ] {
        let error = load(&scratch, &bytes).unwrap_err();
        assert!(matches!(&error, Error::Checkpoint { path, .. } if *path == scratch.path("file")));
        assert!(error.to_string().contains(complaint), "{error}, expected {complaint}");
    }
    // A header's length can begin with the bytes of a pickle.
    load(&scratch, &file(&format!("{:<640}", "{}"), &[]))
        .unwrap()
        .take_store()
        .unwrap()
        .build()
        .unwrap();
}

#[cfg(feature = "zstd")]
#[test]
fn a_small_compressed_file_cannot_claim_a_large_tensor() {
    let header = r#"{"w":{"dtype":"F32","shape":[8589934592],"data_offsets":[0,34359738368]}}"#;
    let packed = zstd::encode_all(&file(header, &[])[..], 1).unwrap();
    assert!(load(&Scratch::new(), &packed).unwrap_err().to_string().contains("cut short"));
}

#[test]
fn too_many_tensors_are_refused() {
    let entry = |n| format!(r#""{n}":{{"dtype":"U8","shape":[0],"data_offsets":[0,0]}},"#);
    let header: String = ["{".into()].into_iter().chain((0..=1_000_000).map(entry)).collect();
    let scratch = Scratch::new();
    let error = checkpoint::load(scratch.write("file", file(&header, &[]))).unwrap_err();
    assert!(error.to_string().ends_with("it has more than 1000000 tensors"), "{error}");
}

#[test]
fn every_flipped_bit_and_every_cut_in_a_file_of_ours_is_caught() {
    let scratch = Scratch::new();
    for mut bytes in ours(&scratch) {
        assert!(load(&scratch, &bytes).is_ok());
        for (at, bit) in (0..bytes.len()).flat_map(|at| (0..8).map(move |bit| (at, 1 << bit))) {
            bytes[at] ^= bit;
            match load(&scratch, &bytes) {
                Err(Error::Checkpoint { cause: CheckpointError::NewerFormat { .. }, .. })
                | Ok(_) => {
                    panic!("bit {bit} of byte {at} was not seen as damage")
                }
                Err(_) => bytes[at] ^= bit,
            }
        }
        assert!((0..bytes.len()).all(|len| load(&scratch, &bytes[..len]).is_err()));
    }
}

#[test]
fn a_newer_format_says_so_whatever_else_it_holds() {
    let scratch = Scratch::new();
    let [saved, _] = ours(&scratch);
    let (header, data) = parts(&saved);
    let newer = header.replace(r#"format":"1""#, r#"format":"3""#).replace("F32", "F99");
    let error = load(&scratch, &resealed(&newer, data)).unwrap_err().to_string();
    assert!(
        error.ends_with("it has format 3 and this release reads up to 2: upgrade paceline"),
        "{error}"
    );
}

/// Mutates headers and mends their checksums, so that the parsers behind the checksum are reached.
/// Whatever loads must also build, train and save without a panic. `FUZZ_ROUNDS` runs it for longer.
#[test]
fn fuzzed_headers_never_panic() {
    const WORDS: [&str; 16] = [
        "0",
        "1",
        "-1",
        "3",
        "1e308",
        "4294967296",
        "9223372036854775807",
        "18446744073709551615",
        "null",
        "true",
        "[]",
        "U8",
        "F16",
        "F64",
        "w",
        "sgd",
    ];
    let rounds = std::env::var("FUZZ_ROUNDS").map_or(5000, |rounds| rounds.parse().unwrap());
    let (scratch, mut loaded) = (Scratch::new(), 0);
    let files = ours(&scratch);
    let (mut stepped, mut pushed) = (0, 0);
    for seed in 0..rounds {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (header, data) = parts(&files[usize::from(seed % 4 == 0)]);
        let (seal, rest) = header.split_at(56);
        // Words and numbers, each with the mark that follows it.
        let is_mark = |c: char| !c.is_alphanumeric() && c != '.' && c != '_';
        let mut pieces: Vec<String> = rest.split_inclusive(is_mark).map(String::from).collect();
        for _ in 0..rng.usize(1..4) {
            let (at, other) = (rng.usize(..pieces.len()), rng.usize(..pieces.len()));
            let mark = pieces[at].matches(is_mark).collect::<String>();
            pieces[at] = match rng.u8(..10) {
                0 => String::new(),
                1 => pieces[other].clone(),
                _ if mark == pieces[at] => continue,
                2..5 => pieces[other].replace(is_mark, "") + &mark,
                _ => WORDS[rng.usize(..WORDS.len())].to_owned() + &mark,
            };
        }
        let bytes = resealed(&(seal.to_owned() + &pieces.concat()), data);
        let Ok(mut checkpoint) = load(&scratch, &bytes) else { continue };
        loaded += 1;
        if seed % 64 == 1 {
            checkpoint.save(scratch.path("again")).unwrap();
        }
        if let Ok(mut state) = checkpoint.take_state("s") {
            stepped += u64::from(state.step(&mut [0.0; 2], &[1.0; 2]).is_ok());
        }
        if let Ok(store) = checkpoint.take_store().and_then(|builder| builder.build()) {
            let gradients = store.new_gradients().unwrap();
            pushed +=
                u64::from(store.prepare().gradients(&gradients).keys([(0, 9)]).commit().is_ok());
        }
    }
    assert!(loaded > rounds / 20 && loaded < rounds * 3 / 4, "{loaded} of {rounds} loaded");
    assert!(stepped > 0 && pushed > 0, "{stepped} steps and {pushed} pushes");
}

#[test]
fn a_save_holds_no_copy_of_a_tensor() {
    let (scratch, values) = (Scratch::new(), vec![1.0; 1 << 20]);
    let store =
        paceline::params::Store::builder().tensor("w", [values.len()], values).build().unwrap();
    let largest = largest_block(|| {
        checkpoint::save(&store, scratch.path("a")).unwrap();
        checkpoint::export_as(&store.snapshot(), scratch.path("b"), checkpoint::Precision::F16)
            .unwrap();
    });
    assert!(largest <= 256 << 10, "a block of {largest} bytes");
}
