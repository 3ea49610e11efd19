//! A server and a client in a forked child. It has a process to itself, since a child holds copies
//! of every other test's sockets.
#![cfg(unix)]
#![allow(unsafe_code, reason = "the standard library cannot fork")]

use std::panic::{AssertUnwindSafe, catch_unwind};

use paceline::optim::Sgd;
use paceline::params::Store;
use paceline::pod::Commit;
use paceline_grpc::{Client, Plan, Server};

/// Runs `child` on a forked copy of `state`, which it then drops, and waits for it to end well.
fn in_child<T>(state: T, child: impl FnOnce(&mut T)) -> T {
    let mut state = state;
    // SAFETY: the child runs only code that is meant to survive a fork, and never returns.
    let id = unsafe { libc::fork() };
    if id == 0 {
        // SAFETY: it takes no pointer. The signal turns a hang into a failure.
        unsafe { libc::alarm(120) };
        let failed = catch_unwind(AssertUnwindSafe(move || child(&mut state))).is_err();
        // SAFETY: it ends the child without the test harness's clean-up.
        unsafe { libc::_exit(failed.into()) };
    }
    let mut status = -1;
    // SAFETY: `status` outlives the call.
    assert_eq!((unsafe { libc::waitpid(id, &mut status, 0) }, status), (id, 0));
    state
}

#[test]
fn children_push_as_new_clients_and_leave_the_parents_server_and_lease_alone() {
    let store = Store::builder().tensor("w", [], [0.0]).optimizer(Sgd::new(1.0)).build().unwrap();
    let server = Server::builder().store(&store).start().unwrap();
    let mut client = Client::builder(server.address()).plan(Plan::new(1)).connect().unwrap();
    let lease = client.take().unwrap().unwrap();

    let mut both = (client, server);
    for _ in 0..2 {
        both = in_child(both, |(client, _)| {
            assert!(!client.heartbeat().unwrap());
            client.push([("w", &[1.0])]).unwrap().receipt().unwrap();
        });
        both = in_child(both, |_| {});
    }
    let (mut client, server) = both;
    client.push([("w", &[1.0])]).unwrap().receipt().unwrap();
    assert_eq!(client.commit(lease, [("w", &[1.0])]).unwrap(), Commit::Applied);
    assert_eq!((store.snapshot().get("w").unwrap()[0], server.stats().failures), (-4.0, 0));
}
