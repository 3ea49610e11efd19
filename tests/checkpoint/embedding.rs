//! The section of an embedding table.

use std::ops::Range;
use std::thread;

use paceline::Error;
use paceline::checkpoint::{Checkpoint, Folder};
use paceline::optim::{Adagrad, Optimizer, Sgd};
use paceline::params::Embedding;

use crate::{Scratch, assert_resumes, parts, resealed};

/// A table of 5 rows of 3, with a rate that was changed, after `pushes` pushes.
pub fn trained(optimizer: impl Into<Optimizer>, pushes: usize) -> Embedding {
    let builder = Embedding::builder(5, 3).optimizer(optimizer);
    let table = builder.weights_with(|row, values| values.fill(row as f32)).build().unwrap();
    table.set_learning_rate(0.1 / 3.0).unwrap();
    train(&table, 0..pushes);
    table
}

fn train(table: &Embedding, pushes: Range<usize>) {
    for push in pushes {
        let gradient = [0, 1, 2, 3, 4, 5].map(|at| ((push + at).pow(2) % 17) as f32 / 8.0 - 1.0);
        table.push(&[push % 4, push * push % 4], &gradient).unwrap();
    }
}

fn contents(table: &Embedding) -> (Vec<f32>, Vec<Option<f32>>) {
    let mut weights = vec![0.0; table.rows() * table.width()];
    table.gather(&Vec::from_iter(0..table.rows()), &mut weights).unwrap();
    (weights, (0..table.rows()).map(|row| table.accumulator(row)).collect())
}

fn rules() -> [(&'static str, Optimizer); 2] {
    [("users", Adagrad::new(0.5).eps(0.25).into()), ("items", Sgd::new(0.5).into())]
}

/// Checks that both tables are `trained` for 7 pushes, and go on exactly as those would.
#[track_caller]
fn assert_tables_resume(checkpoint: &mut Checkpoint<'_>) {
    for (name, optimizer) in rules() {
        let table = checkpoint.take_embedding(name).unwrap();
        assert_eq!(contents(&table), contents(&trained(optimizer, 7)));
        train(&table, 7..30);
        assert_eq!(contents(&table), contents(&trained(optimizer, 30)));
    }
}

fn with_tables(checkpoint: Checkpoint<'static>) -> Checkpoint<'static> {
    rules().into_iter().fold(checkpoint, |all, (name, it)| all.embedding(name, &trained(it, 7)))
}

#[test]
fn tables_resume_bit_for_bit_beside_a_store_also_when_saved_again() {
    let scratch = Scratch::new();
    with_tables(Checkpoint::new().store(&crate::trained(3))).save(scratch.path("a")).unwrap();
    Checkpoint::load(scratch.path("a")).unwrap().save(scratch.path("b")).unwrap();
    let mut loaded = Checkpoint::load(scratch.path("b")).unwrap();
    assert_tables_resume(&mut loaded);
    assert_resumes(loaded.take_store().unwrap().build().unwrap());
    let error = loaded.take_embedding("users").unwrap_err();
    assert!(
        matches!(error, Error::MissingSection { section, .. } if section == r#"embedding "users""#)
    );
}

#[test]
fn a_saver_can_take_tables_along() {
    let scratch = Scratch::new();
    let saver = Folder::new(scratch.path("run"))
        .start_saver_with(&crate::trained(3), |it| Ok(with_tables(it)));
    assert_tables_resume(&mut Checkpoint::load(saver.unwrap().finish().unwrap()).unwrap());
}

/// The file is never rewritten.
#[test]
fn format_1_with_tables_opens_and_resumes() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/format-1-embeddings.safetensors");
    assert_tables_resume(&mut Checkpoint::load(path).unwrap());
}

#[test]
fn any_name_and_a_table_of_no_rows_come_back() {
    let scratch = Scratch::new();
    let names = ["", "paceline.x", "weights.x", "x"];
    let table = |rows| Embedding::builder(rows, 2).optimizer(Adagrad::new(1.0)).build().unwrap();
    let all = (0..).zip(names).fold(Checkpoint::new(), |all, (n, it)| all.embedding(it, &table(n)));
    all.save(scratch.path("file")).unwrap();
    let mut loaded = Checkpoint::load(scratch.path("file")).unwrap();
    assert_eq!(names.map(|name| loaded.take_embedding(name).unwrap().rows()), [0, 1, 2, 3]);
}

#[test]
fn a_save_during_pushes_is_intact_and_has_every_push_that_ended_before_it() {
    let scratch = Scratch::new();
    let table = Embedding::builder(64, 64).optimizer(Sgd::new(1.0)).build().unwrap();
    let (rows, gradient) = (Vec::from_iter(0..64), [-1.0; 64 * 64]);
    thread::scope(|scope| {
        let saver = scope.spawn(|| {
            for _ in 0..10 {
                let before = contents(&table).0;
                Checkpoint::new().embedding("e", &table).save(scratch.path("file")).unwrap();
                let after = contents(&table).0;
                let saved = Checkpoint::load(scratch.path("file")).unwrap().take_embedding("e");
                let saved = contents(&saved.unwrap()).0;
                assert!((0..saved.len()).all(|at| (before[at]..=after[at]).contains(&saved[at])));
            }
        });
        while !saver.is_finished() {
            table.push(&rows, &gradient).unwrap();
        }
    });
}

#[test]
fn a_table_that_could_not_have_been_saved_is_refused_by_name() {
    let scratch = Scratch::new();
    let path = scratch.path("good");
    Checkpoint::new().embedding("e", &trained(Adagrad::new(0.5), 2)).save(&path).unwrap();
    let good = std::fs::read(path).unwrap();
    let (header, data) = parts(&good);
    let complaint = |header: &str, data: &[u8]| {
        Checkpoint::load(scratch.write("bad", resealed(header, data))).unwrap_err().to_string()
    };

    for (from, to, expected) in [
        (r#"rows\":5"#, r#"rows\":5000000000000"#, "is not F32 [5000000000000, 3]"),
        (r#"width\":3"#, r#"width\":0"#, r#"in embedding "e", width is 0"#),
        (r#"decay\":0.0"#, r#"decay\":0.5"#, r#"in embedding "e", weight_decay is 0.5"#),
    ] {
        let error = complaint(&header.replace(from, to), data);
        assert!(error.contains(expected), "{error}");
    }
    // The accumulators follow the 15 weights.
    for (at, value, expected) in [
        (7, f32::NAN, r#"in embedding "e", row 2 of the weights holds a NaN"#),
        (15, -1.0, r#"in embedding "e", an accumulator is -1.0"#),
        (19, f32::INFINITY, r#"in embedding "e", an accumulator is inf"#),
    ] {
        let mut changed = data.to_vec();
        changed[at * 4..][..4].copy_from_slice(&value.to_le_bytes());
        let [old, new] = [data, &changed].map(|it| format!("{:08x}", crc32fast::hash(it)));
        let error = complaint(&header.replace(&old, &new), &changed);
        assert!(error.contains(expected), "{error}");
    }
}
