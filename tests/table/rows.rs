use std::collections::HashMap;
use std::sync::Arc;
use std::thread;

use paceline::Error;
use paceline::table::{Row, Table, TableError};

#[test]
fn a_taken_or_empty_name_is_refused() {
    let table = Table::new();
    table.insert("a", 1).unwrap();
    let error = table.insert("a", 2).unwrap_err();
    assert!(matches!(error, Error::Table(TableError::NameTaken { .. })));
    assert_eq!(error.to_string(), r#"the name "a" is taken"#);
    assert!(matches!(table.insert("", 3), Err(Error::Setting { name: "name", .. })));
    assert_eq!(*table.find("a").unwrap().data(), 1);
    assert_eq!(table.roster().len(), 1);
}

#[test]
fn a_replaced_row_can_tell_and_cannot_remove_its_successor() {
    let table = Table::new();
    let old = table.insert("a", 1).unwrap();
    let (new, replaced) = table.draft("a", 2).unwrap().replace();
    assert_eq!(replaced.as_ref(), Some(&old));
    assert!(old.is_removed() && !new.is_removed());
    assert_ne!(old.id(), new.id());
    assert!(!table.remove_row(&old));
    assert_eq!(table.find("a").as_ref(), Some(&new));
    assert!(table.remove_row(&new));
    assert!(table.roster().is_empty());
}

#[test]
fn a_place_is_reused_only_after_its_last_handle_and_roster() {
    let table = Table::new();
    let order = || table.roster().iter().map(Row::name).collect::<String>();
    let handle = table.insert("a", ()).unwrap();
    table.insert("b", ()).unwrap();
    let roster = table.roster();
    table.remove("a").unwrap();
    table.insert("c", ()).unwrap();
    drop(handle);
    table.insert("d", ()).unwrap();
    assert_eq!(roster.find("a").unwrap().name(), "a");
    drop(roster);
    table.insert("e", ()).unwrap();
    assert_eq!(order(), "ebcd");
}

#[test]
fn data_is_dropped_with_the_last_reference() {
    let (table, data) = (Table::new(), Arc::new(()));
    let kept = table.insert("kept", data.clone()).unwrap();
    table.insert("left", data.clone()).unwrap();
    drop(table.draft("never added", data.clone()).unwrap());
    assert_eq!(Arc::strong_count(&data), 3);
    drop(table);
    assert_eq!(Arc::strong_count(&data), 2);
    drop(kept);
    assert_eq!(Arc::strong_count(&data), 1);
}

#[test]
fn random_operations_match_a_hash_map() {
    for (seed, names, steps) in [(1, 10, 2_000), (2, 300, 5_000), (3, 5_000, 20_000)] {
        let mut random = fastrand::Rng::with_seed(seed);
        let table = Table::new();
        let column = table.add_column("value", 7_u64).unwrap();
        let mut model = HashMap::new();
        let mut stale = Vec::new();
        for step in 0..steps {
            let name = random.u32(0..names).to_string();
            match random.u8(0..6) {
                0 | 1 => {
                    assert_eq!(table.insert(&name, ()).is_ok(), !model.contains_key(&name));
                    model.entry(name).or_insert(7);
                }
                2 => {
                    let (_, old) = table.draft(&name, ()).unwrap().replace();
                    assert_eq!(old.is_some(), model.insert(name, 7).is_some());
                    stale.extend(old);
                }
                3 => {
                    let old = table.remove(&name);
                    assert_eq!(old.is_some(), model.remove(&name).is_some());
                    stale.extend(old);
                }
                4 => match table.find(&name) {
                    Some(row) => {
                        column.set(&row, step).unwrap();
                        assert!(model.insert(name, step).is_some());
                    }
                    None => assert!(!model.contains_key(&name)),
                },
                _ => stale.drain(..).for_each(|row| column.set(&row, u64::MAX).unwrap()),
            }
            if step % 499 == 0 {
                let roster = table.roster();
                let names = roster.iter().map(|row| row.name().to_owned());
                assert_eq!(
                    names.zip(column.scan(&roster).unwrap()).collect::<HashMap<_, _>>(),
                    model
                );
                assert_eq!((roster.len(), roster.iter().count()), (model.len(), model.len()));
            }
        }
    }
}

#[test]
fn churn_on_many_threads_never_shares_a_place() {
    let table = Table::new();
    let owner = table.add_column("owner", 0_u64).unwrap();
    thread::scope(|scope| {
        for id in 1..=4 {
            let (table, owner) = (&table, &owner);
            scope.spawn(move || {
                for round in 0..3_000 {
                    let (row, _) = table.draft(&(round % 5).to_string(), ()).unwrap().replace();
                    assert_eq!(owner.update(&row, |old| old + id).unwrap(), id);
                    table.remove_row(&row);
                    assert_eq!(owner.get(&row).unwrap(), id);
                }
            });
        }
    });
    assert!(table.roster().is_empty());
}
