//! Rows, their reuse, and growth. Under loom the first page holds two rows.

use std::cell::RefCell;

use loom::thread;
use paceline_loom::table::{Column, Row, Table};

use crate::{model, race};

type Cell = (Table<()>, Column<u64>, Row<()>);

fn one_cell() -> Cell {
    let table = Table::new();
    let (column, row) = (table.add_column("x", 0).unwrap(), table.insert("a", ()).unwrap());
    (table, column, row)
}

#[test]
fn row_reuse_against_a_late_writer() {
    model(3, || {
        let table = Table::new();
        let column = table.add_column("x", 0_u64).unwrap();
        let old = table.insert("old", ()).unwrap();
        table.remove("old");
        let inserter = thread::spawn(move || table.insert("new", ()).unwrap());
        column.set(&old, 9).unwrap();
        drop(old);
        assert_eq!(column.get(&inserter.join().unwrap()).unwrap(), 0);
    });
}

#[test]
fn free_slots_are_taken_once_despite_aba() {
    model(2, || {
        let table = Table::new();
        drop(["a", "b"].map(|name| table.draft(name, ()).unwrap()));
        let theirs = table.clone();
        let other = thread::spawn(move || theirs.draft("c", ()).unwrap().clone());
        // Takes both and returns the top one: the head names the same slot as before.
        let (first, second) = (table.draft("d", ()).unwrap(), table.draft("e", ()).unwrap());
        drop(first);
        let other = other.join().unwrap();
        let rest = ["f", "g"].map(|name| table.draft(name, ()).unwrap());
        assert!(other != *second && rest.iter().all(|row| **row != *second && **row != other));
    });
}

#[test]
fn two_inserts_of_one_name() {
    model(2, || {
        let table = Table::new();
        let theirs = table.clone();
        let other = thread::spawn(move || theirs.insert("a", 1).is_ok());
        let won = table.insert("a", 0).is_ok();
        assert_ne!(won, other.join().unwrap());
        assert_eq!(table.roster().len(), 1);
        assert_eq!(*table.find("a").unwrap().data(), i32::from(!won));
    });
}

#[test]
fn replace_against_remove() {
    model(2, || {
        let table = Table::new();
        let old = table.insert("a", ()).unwrap();
        let (theirs, target) = (table.clone(), old.clone());
        let remover = thread::spawn(move || theirs.remove_row(&target));
        let (new, replaced) = table.draft("a", ()).unwrap().replace();
        assert_ne!(replaced.is_some(), remover.join().unwrap());
        assert!(old.is_removed() && !new.is_removed());
        assert_eq!((table.roster().len(), table.find("a")), (1, Some(new)));
    });
}

#[test]
fn growth_against_a_scan() {
    model(2, || {
        let table = Table::new();
        let column = table.add_column("x", 0_u64).unwrap();
        let add = {
            let (table, column) = (table.clone(), column.clone());
            move |name| {
                let draft = table.draft(name, ()).unwrap();
                column.set(&draft, 1).unwrap();
                draft.insert().unwrap();
            }
        };
        add("a");
        add("b");
        let grower = thread::spawn(move || add("c"));
        let roster = table.roster();
        assert_eq!(column.scan(&roster).unwrap().collect::<Vec<_>>(), vec![1; roster.len()]);
        grower.join().unwrap();
    });
}

#[test]
fn growth_against_a_new_column() {
    model(2, || {
        let table = Table::new();
        let theirs = table.clone();
        let grower = thread::spawn(move || {
            let row = theirs.insert("a", ()).unwrap();
            theirs.column::<u64>("x").map_or(0, |column| column.add(&row, 1).map_or(0, |()| 1))
        });
        let column = table.add_column("x", 5_u64).unwrap();
        let added = grower.join().unwrap();
        assert_eq!(column.scan(&table.roster()).unwrap().sum::<u64>(), 5 + added);
    });
}

#[test]
fn two_updates_of_one_cell() {
    let update = |(_, column, row): &Cell| column.update(row, |old| old + 1).unwrap();
    race(2, one_cell, update, update, |_, a, b| assert_eq!(a + b, 1 + 2));
}

#[test]
fn whoever_sees_a_removal_sees_what_came_before() {
    race(
        2,
        one_cell,
        |(table, column, row)| column.set(row, 9).is_ok() && table.remove_row(row),
        |(_, column, row)| !row.is_removed() || column.get(row).unwrap() == 9,
        |_, removed, in_order| assert!(removed && in_order),
    );
}

#[test]
fn two_new_rows_get_a_slot_each() {
    let insert = |(table, column, _): &Cell, name, value| {
        let row = table.insert(name, ()).unwrap();
        column.set(&row, value).unwrap();
    };
    race(
        1,
        one_cell,
        move |cell| insert(cell, "b", 1),
        move |cell| insert(cell, "c", 2),
        |(table, column, _), (), ()| {
            assert_eq!(column.scan(&table.roster()).unwrap().sum::<u64>(), 3);
        },
    );
}

#[test]
fn freeing_a_slot_against_taking_another() {
    let one_free = || {
        let table = Table::new();
        let column = table.add_column("x", 0_u64).unwrap();
        let [free, held] = ["a", "b"].map(|name| table.draft(name, ()).unwrap().clone());
        drop(free);
        (table, column, RefCell::new(Some(held)))
    };
    race(
        2,
        one_free,
        |(_, _, held)| drop(held.take()),
        |(table, ..)| table.draft("c", ()).unwrap().clone(),
        |(table, column, _), (), taken| {
            column.set(&taken, 9).unwrap();
            let _rest = ["d", "e"].map(|name| table.draft(name, ()).unwrap());
            assert_eq!(column.get(&taken).unwrap(), 9);
        },
    );
}
