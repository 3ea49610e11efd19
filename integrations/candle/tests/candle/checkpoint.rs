use candle_core::{DType, Var};
use candle_nn::{Optimizer, VarMap};
use paceline::checkpoint::Checkpoint;
use paceline::optim::{Clip, Sgd};
use paceline_candle::{AdamW, Error, InPlace};

use crate::{CPU, floats, gradients, random};

/// Variables of one size, so that only their names tell them apart. The last is bf16.
fn model(names: &[&str]) -> (VarMap, Vec<Var>) {
    let map = VarMap::new();
    let var = |name: &&str| {
        let var = Var::ones(9, if *name == "c" { DType::BF16 } else { DType::F32 }, CPU).unwrap();
        map.data().lock().unwrap().insert(name.to_string(), var.clone());
        var
    };
    let vars = names.iter().map(var).collect();
    (map, vars)
}

fn train(optimizer: &mut AdamW, vars: &[Var], seeds: std::ops::Range<u64>) {
    optimizer.set_clip(Clip::GlobalNorm(0.5)).unwrap();
    for seed in seeds {
        let each = [0, 1, 2].map(|at| (&vars[at], random(3 * seed + at as u64, 9)));
        optimizer.step(&gradients(each)).unwrap();
    }
}

#[test]
fn a_restored_optimizer_goes_on_with_the_same_bits_in_any_order_of_variables() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run");
    let (map, vars) = model(&["a", "b", "c"]);
    let mut optimizer = AdamW::new_lr(vars.clone(), 1e-3).unwrap();
    train(&mut optimizer, &vars, 0..5);
    optimizer.checkpoint(&map).unwrap().metadata("epoch", "5").save(&path).unwrap();
    train(&mut optimizer, &vars, 5..20);

    let (new_map, new_vars) = model(&["a", "b", "c"]);
    let mut resumed = AdamW::new_lr(new_vars.iter().rev().cloned().collect(), 1e-3).unwrap();
    let mut loaded = Checkpoint::load(&path).unwrap();
    resumed.restore(&new_map, &mut loaded).unwrap();
    assert_eq!(loaded.take_metadata("epoch").unwrap(), "5");
    train(&mut resumed, &new_vars, 5..20);
    assert!(vars.iter().zip(&new_vars).all(|(a, b)| floats(a) == floats(b)));

    for names in [&["a", "b"][..], &["a", "b", "c", "d"], &["a", "x", "c"]] {
        let (map, vars) = model(names);
        let mut other = AdamW::new_lr(vars.clone(), 1e-3).unwrap();
        let error = other.restore(&map, &mut Checkpoint::load(&path).unwrap()).unwrap_err();
        assert!(matches!(error, Error::OtherVariables { .. }), "{error}");
        assert_eq!(floats(&vars[0]), [1.0; 9]);
    }
    let mut descent = InPlace::new(new_vars, Sgd::new(0.1)).unwrap();
    let error = descent.restore(&new_map, &mut Checkpoint::load(&path).unwrap()).unwrap_err();
    assert!(matches!(error, Error::Paceline(paceline::Error::OptimizerChanged { .. })), "{error}");
    assert!(matches!(descent.checkpoint(&map), Err(Error::Unnamed { .. })));
}
