//! Commits that change a table, against the saves and rollbacks that close its gate.

use std::time::Duration;

use paceline_loom::pod::{Closure, Gate};
use paceline_loom::sync::Signal;

use crate::{Note, race};

struct Table {
    gate: Gate,
    signal: Signal,
    pushed: Note,
    restored: Note,
}

fn table() -> Table {
    let (pushed, restored) = Default::default();
    Table { gate: Gate::new(), signal: Signal::new(), pushed, restored }
}

/// Whether it saw the rollback's work, or `None` if it was kept out.
fn commit(table: &Table) -> Option<bool> {
    let _inside = table.gate.try_enter(&table.signal)?;
    table.pushed.write();
    Some(table.restored.is_seen())
}

#[test]
fn a_commit_against_a_rollback_is_wholly_before_it_or_wholly_after() {
    race(
        3,
        table,
        commit,
        |table| {
            let _closed =
                table.gate.close(Closure::Restoring, &table.signal, Duration::MAX).unwrap();
            table.restored.write();
            table.pushed.is_seen()
        },
        |table, after, before| {
            assert!(matches!((after, before), (Some(true) | None, false) | (Some(false), true)));
            assert!(table.gate.try_enter(&table.signal).is_some());
        },
    );
}
