//! A table is never in memory twice.

use paceline::checkpoint::Checkpoint;
use paceline::optim::Adagrad;
use paceline::params::Embedding;

use crate::allocations::bytes_during;
use crate::bits;

#[test]
fn building_saving_and_loading_make_no_second_copy() {
    let (rows, width) = (50_001, 63);
    let size = rows * (width + 1) * size_of::<f32>();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("table.safetensors");
    let (mut built, mut loaded) = (None, None);

    let builder = Embedding::builder(rows, width).optimizer(Adagrad::new(1.0));
    let builder = builder.weights_with(|row, values| values.fill(row as f32));
    let building = bytes_during(|| built = builder.build().ok());
    let table = built.unwrap();
    table.push(&[rows - 1], &vec![1.0; width]).unwrap();
    let saving = bytes_during(|| Checkpoint::new().embedding("e", &table).save(&path).unwrap());
    let loading = bytes_during(|| loaded = Checkpoint::load(&path).ok());

    assert!(saving < size / 10, "{saving} bytes for a table of {size}");
    for bytes in [building, loading] {
        assert!((size..size + size / 10).contains(&bytes), "{bytes} bytes for a table of {size}");
    }
    assert!(bits(&loaded.unwrap().take_embedding("e").unwrap()) == bits(&table));
}
