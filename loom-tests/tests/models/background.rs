//! The library's own threads against their owners.

use std::sync::Arc;

use paceline_loom::sync::{Background, Deadline};

use crate::{Note, model};

#[test]
fn work_that_came_before_the_stop_is_done() {
    model(3, || {
        let notes = Arc::new([(); 2].map(|()| Note::default()));
        let theirs = Arc::clone(&notes);
        let thread = Background::spawn("model", move |control| {
            let [work, done] = &*theirs;
            control.wait(Deadline::NEVER, || work.is_seen().then(|| done.write()));
        });
        let [work, done] = &*notes;
        work.write();
        drop(thread);
        assert!(done.is_seen());
    });
}
