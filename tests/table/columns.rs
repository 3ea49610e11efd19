use std::thread;
use std::time::Duration;

use paceline::Error;
use paceline::clock::Clock;
use paceline::table::{Table, TableError, Value};

#[test]
fn a_column_added_late_covers_old_and_new_rows() {
    let table = Table::new();
    let insert = |i: u32| table.insert(&i.to_string(), ()).unwrap();
    let mut rows: Vec<_> = (0..200).map(insert).collect();
    let columns = [table.add_column("dense", 1), table.add_padded_column("padded", 1)];
    rows.extend((200..500).map(insert));
    table.remove("3").unwrap();
    for column in columns.map(Result::unwrap) {
        column.set(&rows[499], 11_i32).unwrap();
        assert_eq!(column.scan(&table.roster()).unwrap().sum::<i32>(), 509);
        assert_eq!(table.column::<i32>(column.name()).unwrap().get(&rows[499]).unwrap(), 11);
    }
}

#[test]
fn columns_are_found_by_name_and_type() {
    let table = Table::<()>::new();
    table.add_column("x", 0.0).unwrap();
    assert!(matches!(table.add_column("x", 0), Err(Error::Table(TableError::ColumnTaken { .. }))));
    assert_eq!(table.column::<u8>("x").unwrap_err().to_string(), r#"there is no column "x" of u8"#);
    assert!(table.column::<f64>("y").is_err());
    assert!(table.add_column("", 0).is_err());
}

#[test]
fn values_that_are_not_finite_are_refused() {
    let table = Table::new();
    assert!(table.add_column("x", f64::NAN).is_err());
    let column = table.add_column("x", f64::MAX).unwrap();
    let row = table.insert("a", ()).unwrap();
    let error = column.set(&row, f64::NAN).unwrap_err();
    assert_eq!(error.to_string(), r#"NaN is not a valid value for column "x""#);
    assert!(column.update(&row, |old| old * 2.0).is_err());
    assert_eq!(column.get(&row).unwrap(), f64::MAX);
    assert!(!f32::INFINITY.is_valid() && !Duration::MAX.is_valid());
}

#[test]
fn a_row_of_another_table_is_refused() {
    let (ours, theirs) = (Table::new(), Table::new());
    let column = ours.add_column("x", 0_u64).unwrap();
    let (own, other) = (ours.insert("a", ()).unwrap(), theirs.insert("a", ()).unwrap());
    assert!(matches!(column.set(&other, 1), Err(Error::Table(TableError::ForeignRow { .. }))));
    assert!(column.get(&other).is_err() && column.add(&other, 1).is_err());
    assert!(column.scan(&theirs.roster()).is_err());
    assert!(!ours.remove_row(&other));
    assert_eq!(column.get(&own).unwrap(), 0);
}

#[test]
fn built_in_values_survive_packing() {
    fn survives<T: Value + PartialEq>(value: T) {
        assert_eq!(T::unpack(value.pack()), value);
    }
    survives(-3_i8);
    survives(i64::MIN);
    survives(u32::MAX);
    survives(true);
    survives(-1.5_f32);
    survives(1e300);
    survives(Duration::new(3, 7));
    survives(Clock::system().now() + Duration::from_secs(1));
}

#[test]
fn no_concurrent_update_is_lost() {
    let table = Table::new();
    let (count, sum) = (table.add_column("n", 0).unwrap(), table.add_column("s", 0.0).unwrap());
    let row = table.insert("a", ()).unwrap();
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                for _ in 0..20_000 {
                    count.add(&row, 1).unwrap();
                    sum.update(&row, |old| old + 0.5).unwrap();
                }
            });
        }
    });
    assert_eq!((count.get(&row).unwrap(), sum.get(&row).unwrap()), (80_000, 40_000.0));
}
