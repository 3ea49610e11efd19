//! Columns and rows.

use paceline::table::Table;

use crate::harness::never_held_up;

#[test]
fn reads_and_writes_of_one_cell() {
    let table = Table::new();
    let [count, last] = ["count", "last"].map(|name| table.add_column(name, 0_u64).unwrap());
    let (row, roster) = (table.insert("row", ()).unwrap(), table.roster());
    let round = || {
        let before = count.get(&row).unwrap();
        count.add(&row, 1).unwrap();
        last.set(&row, count.update(&row, |count| count + 1).unwrap()).unwrap();
        assert!(count.scan(&roster).unwrap().sum::<u64>() >= before + 2);
    };
    never_held_up(|_| &round);
}

#[test]
fn inserts_and_removals() {
    let table = &Table::new();
    let column = &table.add_column("x", 7_u64).unwrap();
    never_held_up(|thread| {
        move || {
            let row = table.insert(&thread.to_string(), ()).unwrap();
            table.draft("shared", ()).unwrap().replace();
            assert!(column.scan(&table.roster()).unwrap().all(|value| value == 7));
            assert_eq!(table.remove(row.name()), Some(row));
        }
    });
}
