//! Workers on threads of the pod's own.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use super::crew::Crew;
use super::failure::FailureKind;
use super::handle::Pod;
use super::member::Exit;
use super::recovery;
use super::worker::Worker;
use crate::error::{BoxError, Error, Result};
use crate::shards::ShardsError;
use crate::sync::Ordering::Relaxed;
use crate::sync::{AtomicBool, Deadline, thread, unique};

/// How often a run that has lost all its threads looks whether other workers have finished.
const LOOK_EVERY: Duration = Duration::from_millis(100);

/// A thread, and whether it has come out of the caller's closure.
struct Thread(thread::JoinHandle<()>, Arc<AtomicBool>);

/// What ends a wait of [`Pod::run`].
enum Action {
    /// Start a thread for each of these ranks.
    Start(Vec<usize>),
    Return,
}

impl Pod {
    /// Calls `work` on a thread for each worker whose rank is free, and again for each restart and
    /// spare. It returns when they have all ended, after a [shutdown](Self::shutdown) if the run is
    /// over, and with the error that stopped the run if any did.
    ///
    /// A panic or an error from `work` is a [failure](Self::failures) of that worker. A thread that
    /// hangs while training is left behind, which is why `work` cannot borrow. To borrow, use
    /// threads of your own and [`join`](Self::join).
    pub fn run(
        &self,
        work: impl Fn(&mut Worker) -> Result<(), BoxError> + Send + Sync + 'static,
    ) -> Result<()> {
        self.shared.require_process()?;
        let (shared, work, run) = (&*self.shared, Arc::new(work), unique());
        let (mut ranks, mut threads) = (Vec::from_iter(0..shared.dealer.rules.workers), Vec::new());
        let started = loop {
            if let Err(error) = self.start(&ranks, run, &work, &mut threads) {
                self.stop();
                break Err(error);
            }
            let poll = || self.next_action(&shared.control.crew.load(), run);
            let action = loop {
                if let Some(action) = shared.control.changed.wait(Deadline::after(LOOK_EVERY), poll)
                {
                    break action;
                }
            };
            match action {
                Action::Start(vacancies) => ranks = vacancies,
                Action::Return => break Ok(()),
            }
        };
        // Relaxed: a worker sets its flag before it leaves the crew, whose swap orders the two.
        for Thread(thread, _) in threads.into_iter().filter(|thread| thread.1.load(Relaxed)) {
            // The closure's panics have been caught.
            let _ = thread.join();
        }
        let ended = if shared.goes_on() { Ok(()) } else { self.shutdown() };
        started.and(shared.control.check()).and(ended)
    }

    /// What the call numbered `run` should do next, unless it should go on waiting.
    fn next_action(&self, crew: &Crew, run: u64) -> Option<Action> {
        let goes_on = self.shared.goes_on() && crew.error.is_none();
        if goes_on && !crew.vacancies.is_empty() {
            return Some(Action::Start(crew.vacancies.keys().copied().collect()));
        }
        let working = crew.present().any(|member| member.run == run);
        let may_recover = goes_on && crew.deserted.is_some();
        (!working && !may_recover).then_some(Action::Return)
    }

    fn start(
        &self,
        ranks: &[usize],
        run: u64,
        work: &Arc<impl Fn(&mut Worker) -> Result<(), BoxError> + Send + Sync + 'static>,
        threads: &mut Vec<Thread>,
    ) -> Result<()> {
        // All join before any starts, so that none passes a barrier without the rest.
        let mut workers = Vec::new();
        for &rank in ranks {
            match Worker::join(self, rank, run) {
                Ok(worker) => workers.push(worker),
                Err(Error::Shards(ShardsError::RankTaken { .. }) | Error::Pod(_)) => {}
                Err(error) => return Err(error),
            }
        }
        for mut worker in workers {
            let (work, ended) = (work.clone(), Arc::new(AtomicBool::new(false)));
            let (name, theirs) = (format!("paceline-worker-{}", worker.rank()), ended.clone());
            let body = move || {
                let result = catch_unwind(AssertUnwindSafe(|| work(&mut worker)));
                // Relaxed: see `run`, whose join orders the rest.
                theirs.store(true, Relaxed);
                let (kind, message) = match result {
                    Ok(Ok(())) => return,
                    // The closure is only passing on why the run has stopped.
                    Ok(Err(error))
                        if matches!(error.downcast_ref(), Some(Error::Pod(_)))
                            && !worker.pod().shared.control.is_running() =>
                    {
                        return;
                    }
                    Ok(Err(error)) => (FailureKind::of(&*error), error.to_string()),
                    Err(panic) => match Error::panicked(&*panic) {
                        Error::Panicked { message } => (FailureKind::Software, message),
                        other => (FailureKind::Software, other.to_string()),
                    },
                };
                recovery::fail(
                    &worker.holder.shared,
                    &worker.holder.member,
                    Exit::Failed,
                    kind,
                    message,
                );
            };
            let thread = thread::Builder::new().name(name).spawn(body);
            let thread = thread.map_err(|source| Error::io("start a worker's thread", source))?;
            threads.push(Thread(thread, ended));
        }
        Ok(())
    }
}
