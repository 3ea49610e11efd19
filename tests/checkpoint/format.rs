//! Files that earlier releases wrote. They are never rewritten: they must keep opening, whole.

use paceline::checkpoint::Checkpoint;

use crate::assert_resumes;

#[test]
fn format_1_opens_and_resumes() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/format-1.safetensors");
    let mut checkpoint = Checkpoint::load(path).unwrap();
    let store = checkpoint.take_store().unwrap().build().unwrap();
    assert_eq!(store.version(), 7);
    assert_resumes(store);

    let mut state = checkpoint.take_state("head").unwrap();
    assert_eq!((state.steps(), state.learning_rate()), (1, 0.25));
    assert_eq!(state.moments().collect::<Vec<_>>(), [[1.0, -1.5], [1.0, 2.25]]);
    // It scales by 2 and clamps to 3.
    state.step(&mut [0.0; 2], &[1.0, -4.0]).unwrap();
    assert_eq!(state.moments().collect::<Vec<_>>(), [[1.5, -2.25], [1.75, 3.9375]]);

    assert_eq!(
        checkpoint.take_ledger("reader").unwrap().runs(4).collect::<Vec<_>>(),
        [0..=1, 9..=9]
    );
    assert_eq!(checkpoint.take_metadata("seed").unwrap(), "42");
    assert_eq!(checkpoint.take_metadata("paceline.note").unwrap(), "escaped");
}
